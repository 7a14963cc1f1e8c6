"""Formatting rates, sample counts and failed tests as text."""

from keras_aradals.evaluation.sections import Section
from keras_aradals.evaluation.significance import Failure


def format_rate(value: float) -> str:
    """Format a percentage, with a second decimal near 0 and 1."""
    return f"{value:.2%}" if 0 < min(value, 1 - value) < 0.01 else f"{value:.1%}"


def format_count(value: float) -> str:
    """Format an expected count, with decimals only if it is small."""
    return f"{value:,.0f}" if value >= 9.95 else f"{round(value, 2):.2g}"


def has_labels(model: Section) -> bool:
    """Return `Task.has_independent_labels` for a stored section."""
    return "labels" in model


def has_positions(model: Section) -> bool:
    """Return `Task.has_positions` for a stored section."""
    return "spatial_rank" in model


def get_nouns(model: Section) -> dict[str, str]:
    """Return what the task calls its samples, predictions and classes."""
    sample, prediction = {
        0: ("sample", "prediction" if has_labels(model) else "sample"),
        1: ("sequence", "token"),
        2: ("image", "pixel"),
    }.get(model.get("spatial_rank", 0), ("volume", "voxel"))
    is_multilabel = has_labels(model)
    return {
        "sample": sample,
        "samples": f"{sample}s",
        "predictions": f"{prediction}s",
        # What a class's rate is a fraction of.
        "trials": "samples" if is_multilabel else f"{prediction}s",
        "class": "label" if is_multilabel else "class",
        "classes": "labels" if is_multilabel else "classes",
    }


def describe_metrics(section: Section) -> str:
    return (
        f"It is right {format_rate(section['accuracy'])} of the time and "
        f"{format_rate(section['confidence'])} confident on average. Its ECE is "
        f"{format_rate(section['ece'])}, where a perfectly calibrated model would score about "
        f"{format_rate(section['ece_noise_floor'])}."
    )


def describe_failure(section: Section, failure: Failure, nouns: dict[str, str]) -> str:
    """Return sentences on one failed test of `section`, which is a model's or a subset's."""
    test_name = failure["kind"]
    if test_name == "confidence":
        gap = section["confidence"] - section["accuracy"]
        direction = "over-confident" if gap > 0 else "under-confident"
        if abs(gap) < section["ece"] / 2:
            direction = "over-confident on some inputs and under-confident on others"
        # After a single class's failure, the overall direction may well be the opposite.
        is_first = failure is section["faults"][0]
        subject = "The model" if is_first else f"Over all {nouns['classes']} together, it"
        return f"{subject} is {direction}. {describe_metrics(section)}"
    if test_name in ("base_rates", "bands"):
        subject = "base rates" if test_name == "base_rates" else "probabilities"
        return (
            f"Many classes' {subject} are off. No class shows it alone, but together their gaps "
            f"are {failure['times_chance']:.1f} times as wide as chance would make them."
        )
    name, claimed, observed = failure["name"], failure["claimed"], failure["observed"]
    prediction = f'{"the absence of " if failure.get("is_absent") else ""}"{name}"'
    if test_name == "confident_errors":
        count, subject = failure["trials"], "" if name is None else f" of {prediction}"
        percent = 100 * failure["min_confidence"]
        return (
            f"Its {count:,} predictions{subject} with at least {percent:g}% "
            f"confidence are {'over' if observed > claimed else 'under'}-confident: "
            f"{observed * count:,.0f} are wrong, where {format_count(claimed * count)} errors are "
            "expected."
        )
    if test_name == "base_rate":
        return (
            f'The base rate of {nouns["class"]} "{name}" is wrong: the model gives it '
            f"{format_rate(claimed)} on average, but it is {format_rate(observed)} of the "
            f"{nouns['trials']}."
        )
    if test_name == "predicted_class":
        return (
            f"When it predicts {prediction}, it is {format_rate(claimed)} confident and right "
            f"{format_rate(observed)} of the time."
        )
    (low, high), subject = failure["band"], f'{nouns["class"]} "{name}"'
    return (
        f"Where it gives {'a class' if name is None else subject} a probability from {low:.0%} to "
        f"{high:.0%}, the mean is {format_rate(claimed)}, but that {nouns['class']} occurs "
        f"{format_rate(observed)} of the time."
    )
