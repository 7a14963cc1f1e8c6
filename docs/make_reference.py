"""Writes docs/reference.md from the docstrings: python -m docs.make_reference."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_aradals as ka

_METHODS = ("__call__", "history", "save_state", "load_state", "reliability", "error_bound")
_METHODS += ("predict", "check", "check_outputs", "save", "load", "to_dict", "to_json", "to_html")


def _iterate_public_names() -> Iterator[tuple[str, Any]]:
    for name in sorted(ka.__all__, key=lambda name: inspect.ismodule(getattr(ka, name))):
        value = getattr(ka, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{item}", getattr(value, item)) for item in value.__all__)
        elif callable(value):
            yield name, value


def _format_signature(value: Any) -> str:
    if isinstance(value, property):
        return ""
    is_record = inspect.isclass(value) and issubclass(value, tuple)
    signature = inspect.signature(
        value.__init__ if inspect.isclass(value) and not is_record else value
    )
    parameters = [
        item.replace(annotation=item.empty)
        for item in signature.parameters.values()
        if item.name != "self"
    ]
    return re.sub(r"\('gaussian_noise'.*?\)", "MAIN_TYPES", str(inspect.Signature(parameters)))


def _convert_to_markdown(docstring: str) -> Iterator[str]:
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            entries = re.sub(r"\n +", " ", textwrap.dedent(body))
            yield ("" if title == "Args:" else f"{title}\n\n") + re.sub(
                r"(?m)^(\w+):", r"- `\1`:", entries
            )
        elif title == "Returns:":
            yield f"Returns: {' '.join(body.split())}"
        else:
            yield f"```pycon\n{paragraph}\n```" if title.startswith(">>>") else paragraph


def render_page() -> str:
    parts = ["# API reference", "Made from the docstrings by `python -m docs.make_reference`."]
    for name, value in _iterate_public_names():
        parts += [
            f"## {name}",
            f"`ka.{name}{_format_signature(value)}`",
            *_convert_to_markdown(value.__doc__),
        ]
        owners = [
            item
            for item in getattr(value, "__mro__", ())
            if item.__module__.startswith(ka.__name__)
        ]
        for method in _METHODS if name != "AdaLS" else ():
            member = next((getattr(item, method) for item in owners if method in vars(item)), None)
            if member is not None and member.__doc__:
                parts += [
                    f"### `.{method}{_format_signature(member)}`",
                    *_convert_to_markdown(member.__doc__),
                ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_page(), encoding="utf-8")
