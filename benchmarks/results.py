"""A study's results: one JSON file, with a line for each finished piece of work."""

import fcntl
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_aradals.utils.files import write_atomically


def read_results(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def get_or_compute_result(path: Path, key: str, compute: Callable[[], Any]) -> Any:
    """Return the stored result of `key`. If there is none, call `compute` and store it."""
    if key not in read_results(path):
        value = json.loads(json.dumps(compute()), parse_float=lambda text: round(float(text), 4))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may work on one study, each on methods of its own.
        with Path(__file__).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries = sorted((read_results(path) | {key: value}).items())
            lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(item)}" for name, item in entries)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    return read_results(path)[key]


def fill_page(page: Path, parts: dict[str, str]) -> None:
    """Put each part between the page's `<!-- name -->` and the next `<!-- end -->`."""
    text = re.sub(
        rf"(<!-- ({'|'.join(parts)}) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    with write_atomically(page) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
