"""Findings that do not affect the verdict, and the limits of a pass."""

from collections.abc import Iterator

from keras_aradals.evaluation.sections import LOW_RECALL, Section
from keras_aradals.evaluation.wording import format_rate, get_nouns, has_labels, has_positions
from keras_aradals.utils.text import format_names

_SMALL_SAMPLE, _SMALL_CLASS = 1000, 100
# The gap that a test detects with a power of 80%, in standard errors.
_DETECTABLE_Z_SCORE = 3.7
_MIN_ATTACK_SUCCESS = 0.9


def list_other_findings(model: Section, verdict: str) -> list[str]:
    is_rough = verdict != "calibrated" and model["samples"] < _SMALL_SAMPLE
    describers = (
        describe_low_recall,
        _describe_majority_baseline,
        _describe_out_of_scope,
        _describe_selective_prediction,
        _describe_robustness,
        _describe_shift,
        _describe_attack_success,
    )
    findings = [finding for describe in describers if (finding := describe(model))]
    if is_rough and not has_positions(model):
        findings.append(f"With only {model['samples']} samples, all these metrics are rough.")
    return findings


def describe_limits(model: Section) -> Iterator[str]:
    """Yield sentences on the miscalibration that the tests could have missed."""
    samples, bins, nouns = model["samples"], model["reliability"], get_nouns(model)
    if samples < _SMALL_SAMPLE:
        pairs = zip(bins["counts"], bins["confidence"], strict=True)
        variance = sum(count * abs(mean * (1 - mean)) for count, mean in pairs if count)
        # Even a model that is always confident needs a few errors to show them.
        binomial_error = max(variance, 1) ** 0.5 / model["predictions"]
        gap = _DETECTABLE_Z_SCORE * max(binomial_error, model.get("accuracy_standard_error", 0))
        yield (
            f"With {samples} {nouns['samples']}, a confidence that is off by {100 * gap:.2g} "
            "points could go undetected."
        )
    if model["rare_classes"]:
        yield (
            f"For {model['rare_classes']:,} of the {model['classes']:,} {nouns['classes']} there "
            f"are too few {nouns['samples']} to judge the {nouns['class']} by itself."
        )
    elif majority := model.get("commonest_class"):
        others = round(model["predictions"] * (1 - majority["share"]))
        if others < min(_SMALL_CLASS, model["predictions"] / 5):
            name = majority["name"]
            yield f'Only {others} {nouns["trials"]} are not "{name}", so their rate is rough.'
    if small := [group["name"] for group in model["groups"] if group["verdict"] == "undecided"]:
        yield f"These groups are too small to judge: {format_names(small, 8)}."
    if "confident_errors" not in model:
        yield "This report's format predates the test of errors among confident predictions."


def describe_low_recall(model: Section) -> str | None:
    """Return a warning if the predicted class misses most of a class, which accuracy hides."""
    lowest, nouns = model.get("lowest_recall"), get_nouns(model)
    if lowest is None or lowest["recall"] >= LOW_RECALL:
        return None
    is_multilabel = has_labels(model)
    fraction = f"only {lowest['recall']:.0%}" if lowest["recall"] else "none"
    sentence = (
        f"{'A threshold of 0.5' if is_multilabel else 'The top class'} finds "
        f"{fraction} of the {lowest['samples']:,} {nouns['trials']} of "
        f'"{lowest["name"]}", although the accuracy is {format_rate(model["accuracy"])}.'
    )
    if (count := lowest["low_recall_classes"]) > 1:
        sentence += f" The recall is below {LOW_RECALL:.0%} for {count:,} {nouns['classes']}."
    if is_multilabel or model["classes"] == 2:
        sentence += " To find more, choose a threshold with min_recall."
    return sentence


def _describe_majority_baseline(model: Section) -> str | None:
    majority = model.get("commonest_class")
    if majority is None or model["accuracy"] > majority["share"]:
        return None
    return (
        f"Its accuracy of {format_rate(model['accuracy'])} is no better than the "
        f'{format_rate(majority["share"])} of always predicting "{majority["name"]}".'
    )


def _describe_out_of_scope(model: Section) -> str | None:
    if (in_scope := model.get("in_scope")) is None:
        return None
    count = model["samples"] - in_scope["samples"]
    total = model["confidence"] * model["samples"] - in_scope["confidence"] * in_scope["samples"]
    return (
        f"{count:,} samples are out of scope and count as errors. Their mean confidence is "
        f"{format_rate(total / count)}. On the others, the accuracy is "
        f"{format_rate(in_scope['accuracy'])} and the ECE {format_rate(in_scope['ece'])}."
    )


def _describe_selective_prediction(model: Section) -> str | None:
    feasible = [row for row in model.get("thresholds", ()) if row["threshold"] is not None]
    if not feasible:
        return None
    row = next((row for row in feasible if row["max_error"] >= 0.02), feasible[0])
    sentence = (
        f"A confidence threshold can accept {row['coverage']:.1%} of the inputs with at most "
        f"{row['max_error']:.0%} of those wrong"
    )
    if affected := row["hardest_hit"]:
        sentence += (
            f', but it then accepts {affected["share"]:.0%} of class "{affected["name"]}" wrongly'
        )
    return f"{sentence}."


def _describe_robustness(model: Section) -> str | None:
    if not model["robustness_halves"] or not model["attack_success"]:
        return None
    levels, halves = model["robustness_levels"], model["robustness_halves"]
    if not any(level["ece_interval"][0] > level["ece_noise_ceiling"] for level in levels):
        return (
            "Less robust inputs are not clearly worse calibrated: chance could explain the ECE of "
            "each robustness level."
        )
    less_robust, more_robust = (
        [bound - half["ece_noise_floor"] for bound in half["ece_interval"]] for half in halves
    )
    index = max(range(len(levels)), key=lambda i: levels[i]["ece"] - levels[i]["ece_noise_floor"])
    summary = "Calibration by robustness"
    if less_robust[0] > more_robust[1] and index < len(levels) / 2:
        summary = "Less robust inputs are worse calibrated"
    elif more_robust[0] > less_robust[1] and index >= len(levels) / 2:
        summary = "Here the more robust inputs are the worse calibrated"
    return (
        f"{summary}: the ECE is furthest above its noise floor at level {index + 1} of "
        f"{len(levels)}, with {format_rate(levels[index]['ece'])} against "
        f"{format_rate(levels[index]['ece_noise_floor'])}."
    )


def _describe_shift(model: Section) -> str | None:
    if "shift" not in model:
        return None
    average = model["shift"]["average"]
    return (
        f"On {model['shift']['source']}, its accuracy averages {average['accuracy']:.1%} and its "
        f"ECE {average['ece']:.1%}."
    )


def _describe_attack_success(model: Section) -> str | None:
    if model["attack_success"] is None or model["attack_success"] >= _MIN_ATTACK_SUCCESS:
        return None
    return (
        f"The attack flipped only {model['attack_success']:.0%} of the inputs, so the upper "
        "robustness levels are in no meaningful order."
    )
