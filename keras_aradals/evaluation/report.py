"""An audit's result, as text, HTML and JSON."""

import copy
import json
import textwrap
from typing import Any

from keras_aradals.evaluation.migrations import FORMAT_VERSION, migrate_section
from keras_aradals.evaluation.page import render_page
from keras_aradals.evaluation.sections import Section
from keras_aradals.evaluation.verdict import draw_conclusions
from keras_aradals.utils.files import write_atomically
from keras_aradals.utils.text import escape_control_characters
from keras_aradals.utils.types import FilePath

# Each row's format and its key in a model's section. A row that no model has is left out.
_TABLE_ROWS = {
    "Verdict": ("{}", "verdict"),
    "Samples": ("{:,}", "samples"),
    "Accuracy": ("{:.2%}", "accuracy"),
    "Accuracy of the commonest class alone": ("{0[share]:.2%}", "commonest_class"),
    "Lowest recall": ("{0[recall]:.2%}", "lowest_recall"),
    "Macro F1 at 0.5": ("{:.2%}", "macro_f1"),
    "Mean IoU": ("{:.2%}", "mean_iou"),
    "Mean confidence": ("{:.2%}", "confidence"),
    "ECE": ("{:.2%}", "ece"),
    "ECE, 95% interval": ("{0[0]:.2%} to {0[1]:.2%}", "ece_interval"),
    "ECE noise floor": ("{:.2%}", "ece_noise_floor"),
    "NLL": ("{:.4f}", "nll"),
    "Brier score": ("{:.4f}", "brier"),
    "AURC": ("{:.2%}", "aurc"),
    "Variance over runs": ("{:.4f}", "variance"),
    "Shifted ECE": ("{0[average][ece]:.2%}", "shift"),
}
_SUBSET_COLUMNS = {
    "Accuracy": "accuracy",
    "Confidence": "confidence",
    "ECE": "ece",
    "Noise floor": "ece_noise_floor",
}


class Report:
    """The result of `audit`. `Report(saved_dict)` opens one that `to_dict` or `to_json` gave.

    Attributes:
        models: Each model's results, by name. `["verdict"]` is "calibrated", "miscalibrated", or
            "undecided" if the samples are too few. `["calibrated"]` is true only for the first.
            `["findings"]` holds sentences, the worst first, and `["remedy"]` what to do.
            `["groups"]` holds each group's `name`, `verdict` and metrics, and for a multi-label
            task `["labels"]` holds each label's.
    """

    def __init__(self, figures: dict[str, Any]) -> None:
        version: Any = figures.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1) or "models" not in figures:
            raise ValueError(
                f"This release reads reports of format versions 1 to {FORMAT_VERSION}. Received: "
                f"version {version}, with the keys {list(figures)!r:.100}. Pass a dict from "
                "`to_dict()`, or upgrade keras_aradals."
            )
        sections = [_to_json_types(migrate_section(model, version)) for model in figures["models"]]
        self.models: dict[str, Section] = {
            model["name"]: model | draw_conclusions(model) for model in sections
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all results, as values that strict JSON can hold."""
        return {"format_version": FORMAT_VERSION, "models": copy.deepcopy([*self.models.values()])}

    def to_json(self, path: FilePath) -> None:
        """Write `to_dict()` to a file, atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(self.to_dict(), allow_nan=False), "utf-8")

    def to_html(self, path: FilePath) -> None:
        """Write one self-contained page, atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(render_page(self, self._build_table(), True), "utf-8")

    def _repr_html_(self) -> str:
        return render_page(self, self._build_table(), is_document=False)

    def _build_table(self) -> list[list[str]]:
        def format_cell(model: Section, template: str, key: str) -> str:
            missing = "infinite" if key == "nll" else ""
            return missing if model.get(key) is None else template.format(model[key])

        models = self.models.values()
        rows = [
            [title, *(format_cell(m, *row) for m in models)] for title, row in _TABLE_ROWS.items()
        ]
        return [["", *self.models], *(row for row in rows if any(row[1:]))]

    def __repr__(self) -> str:
        lines = _align_columns(self._build_table())
        for name, model in self.models.items():
            lines += ["", f"{escape_control_characters(name)}:"] if len(self.models) > 1 else [""]
            levels = {
                f"{number}{' (least robust)' if number == 1 else ''}": level
                for number, level in enumerate(model["robustness_levels"], 1)
            }
            for title, key in (("Group", "groups"), ("Region", "regions")):
                lines += _format_subsets(
                    title, {f"{s['name']}: {s['verdict']}": s for s in model[key]}
                )
            lines += _format_subsets("Robustness level", levels)
            worst, *others = model["findings"]
            for sentence in filter(None, (worst, model["remedy"], *others)):
                text = escape_control_characters(sentence)
                lines += textwrap.wrap(text, 88, initial_indent="- ", subsequent_indent="  ")
        return "\n".join(lines)


def _format_subsets(title: str, subsets: dict[str, Section]) -> list[str]:
    rows = [
        [name, *(f"{subset[key]:.1%}" for key in _SUBSET_COLUMNS.values())]
        for name, subset in subsets.items()
    ]
    return [*_align_columns([[title, *_SUBSET_COLUMNS], *rows]), ""] if rows else []


def _align_columns(rows: list[list[str]]) -> list[str]:
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _to_json_types(value: Any) -> Any:
    """Convert arrays to lists, NumPy scalars to Python's, and NaN and infinity to None."""
    text = json.dumps(value, default=lambda array: array.tolist())
    return json.loads(text, parse_constant=lambda _: None)
