"""A model's verdict, its findings with the worst first, and a recommendation."""

from keras_aradals.evaluation.findings import describe_limits, list_other_findings
from keras_aradals.evaluation.sections import MIN_CLASS_SAMPLES, Section
from keras_aradals.evaluation.wording import (
    describe_failure,
    describe_metrics,
    get_nouns,
    has_labels,
    has_positions,
)
from keras_aradals.utils.text import format_names

_MIN_SAMPLES, _MIN_IMAGES, _RECOMMENDED_SAMPLES = 100, 20, 1000
_MAX_DESCRIBED_SUBSETS = 3


def draw_conclusions(model: Section) -> Section:
    """Return `verdict`, `calibrated`, `findings` and `remedy`, and each subset's `verdict`."""
    subsets = {
        key: [subset | {"verdict": _get_subset_verdict(model, subset)} for subset in model[key]]
        for key in ("groups", "regions")
    }
    model = model | subsets
    if findings := _describe_failures(model):
        verdict, recommendation = "miscalibrated", _recommend_action(model)
    elif reason := _explain_undecided(model):
        verdict, findings, recommendation = "undecided", [reason[0]], reason[1]
    else:
        verdict, findings, recommendation = "calibrated", [_describe_pass(model)], None
    return subsets | {
        "calibrated": verdict == "calibrated",
        "verdict": verdict,
        "findings": findings + list_other_findings(model, verdict),
        "remedy": recommendation,
    }


def _has_too_few_samples(model: Section, section: Section) -> bool:
    if not has_positions(model):
        return section["samples"] < _MIN_SAMPLES
    return section["samples"] < _MIN_IMAGES or section["effective_samples"] < _MIN_SAMPLES


def _get_subset_verdict(model: Section, subset: Section) -> str:
    if subset["faults"]:
        return "miscalibrated"
    return "undecided" if _has_too_few_samples(model, subset) else "calibrated"


def _describe_failures(model: Section) -> list[str]:
    nouns, failures = get_nouns(model), model["faults"]
    # A failure in one probability bin mostly repeats a broader one.
    described = failures[:1] + [f for f in failures[1:] if not f["kind"].startswith("band")]
    findings = [describe_failure(model, failure, nouns) for failure in described]
    if len(names := model["failed_classes"]) > 1 and (model["classes"] > 2 or has_labels(model)):
        findings.append(
            f"{len(names):,} of the {model['classes']:,} {nouns['classes']} fail a test, the worst "
            f"first: {format_names(names, 8)}."
        )
    # Where the whole model fails, its subsets mostly repeat that.
    for key, prefix in (("groups", 'In the group "{}"'), ("regions", "For {predictions} {}")):
        failed = [subset for subset in model[key] if subset["faults"]]
        failed.sort(key=lambda subset: -max(f.get("z_score", 0) for f in subset["faults"]))
        limit = int(key == "groups") if failures else _MAX_DESCRIBED_SUBSETS
        for subset in failed[:limit]:
            text = describe_failure(subset, subset["faults"][0], nouns)
            findings.append(
                f"{prefix.format(subset['name'], **nouns)}, {text[0].lower()}{text[1:]}"
            )
        if key == "groups" and failed[limit:]:
            listed = format_names([subset["name"] for subset in failed], 8)
            findings.append(f"{len(failed)} of the {len(model[key])} groups fail: {listed}.")
    return findings


def _explain_undecided(model: Section) -> tuple[str, str] | None:
    """Return why passing the tests proves nothing and what to do, or None if it does."""
    nouns = get_nouns(model)
    size = "100" if has_positions(model) else f"{_RECOMMENDED_SAMPLES:,}"
    action = (
        f"Audit on more held-out data: {size} {nouns['samples']}, and at least 20 with each "
        f"{nouns['class']}."
    )
    if "base_rates" not in model:
        return (
            "This report's format holds only the top label's metrics. They fail no test, but "
            "errors that cancel between the classes would not show in them.",
            "Audit the model again.",
        )
    question = "to tell whether it is calibrated."
    if _has_too_few_samples(model, model):
        return f"{model['samples']} {nouns['samples']} are too few {question}", action
    if (majority := model.get("commonest_class")) is None:
        is_rare = model["rare_classes"] == model["classes"]
        return (f"Every label has too few positives {question}", action) if is_rare else None
    if model["predictions"] * (1 - min(majority["share"], majority["claimed"])) < MIN_CLASS_SAMPLES:
        return f'Too few {nouns["trials"]} are not "{majority["name"]}" {question}', action
    return None


def _describe_pass(model: Section) -> str:
    """State the pass together with what the tests could have missed."""
    scope = f"any {get_nouns(model)['class']}{' or group' if model['groups'] else ''}"
    summary = (
        f"No miscalibration shows in the confidence, the base rates or {scope}, beyond gaps that "
        "are small or could be chance."
    )
    return " ".join([summary, describe_metrics(model), *describe_limits(model)])


def _recommend_action(model: Section) -> str:
    is_array = "keras_name" in model and model["keras_name"] is None
    arguments = "p_val, y_val" if is_array else "model, x_val, y_val"
    if model.get("ignore_class") is not None:
        arguments += f", ignore_class={model['ignore_class']}"
    if model["faults"] and "in_scope" in model and not model["in_scope"]["faults"]:
        return (
            "The in-scope samples pass, so the out-of-scope ones are the cause. To reject them, "
            f"call `ka.choose_threshold({arguments}, max_error=0.05, unknown_label=...)`."
        )
    if not model["faults"] and any(group["faults"] for group in model["groups"]):
        return (
            "One calibration does not fit all groups. Call `ka.calibrate` on each failing group's "
            "held-out samples, or train with the attribute as an input. To keep one rule for all, "
            "pass `groups=` to `ka.choose_threshold` or `ka.prediction_sets`."
        )
    if not model["faults"]:
        return (
            "Boundaries and interiors need different corrections, which one calibrator cannot "
            f"give. Use `ka.prediction_sets({arguments})` for a guarantee on the mean coverage."
        )
    if model.get("has_calibrator"):
        other_method = (
            "" if has_labels(model) or has_positions(model) else ', or with `method="isotonic"`'
        )
        return (
            f"It has a calibrator already. Call `ka.calibrate({arguments})` on the original model, "
            f"with more held-out data that is drawn like this data{other_method}."
        )
    return (
        f"Call `ka.calibrate({arguments})` with other held-out data of the same class "
        "distribution, and audit the result."
    )
