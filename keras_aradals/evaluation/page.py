"""Rendering a report as self-contained HTML."""

import base64
import io
import warnings
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from keras_aradals import plots
from keras_aradals.evaluation.findings import describe_low_recall
from keras_aradals.evaluation.wording import format_count, get_nouns
from keras_aradals.plots.common import ReportLike
from keras_aradals.plots.reliability import plot_pooled_curve, plot_region_reliability

_PLOTS: dict[str, Any] = vars(plots) | {
    "pooled_curve": plot_pooled_curve,
    "region_reliability": plot_region_reliability,
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("keras_aradals.evaluation", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "describe_low_recall": describe_low_recall,
    "format_count": format_count,
    "get_nouns": get_nouns,
}


def render_page(report: ReportLike, table: list[list[str]], is_document: bool) -> str:
    """Return a whole HTML document, or a fragment for a notebook."""

    def render_chart(
        name: str, width: float = 4.6, height: float = 3.5, **arguments: object
    ) -> str:
        figure, buffer = Figure(figsize=(width, height), layout="constrained"), io.BytesIO()
        # The browser sets the text, so it has a font for names in any script.
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            _PLOTS[name](report, ax=figure.subplots(), **arguments)
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(buffer, format="svg", metadata=metadata)
        return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()

    return _TEMPLATES.get_template("report.html.jinja").render(
        models=list(report.models.values()),
        table=table,
        render_chart=render_chart,
        is_document=is_document,
    )
