"""`keras-aradals audit`."""

from keras_aradals.calibration.calibrate import METHODS, calibrate
from keras_aradals.cli.commands import Flags
from keras_aradals.cli.samples import check_source_flags, parse_numbers, validate_suffix
from keras_aradals.cli.saved_model import SavedModel
from keras_aradals.evaluation.audit import audit
from keras_aradals.evaluation.report import Report
from keras_aradals.utils.text import format_names, print_message
from keras_aradals.utils.validation import validate_choice

# A calibrator is cheap, so its batches are as large as memory allows.
_CALIBRATION_BATCH_SCORES = 2**21


def run_command(flags: Flags) -> None:
    output_path = validate_suffix(flags, "output", ".htm", ".html", ".json")
    check_source_flags(flags)
    if not flags.calibrated and (flags.class_prior or flags.method != "auto"):
        raise ValueError("--class_prior and --method need --calibrated.")
    report = _audit_model(flags) if flags.predictions is None else _audit_predictions(flags)
    (report.to_json if output_path.suffix.lower() == ".json" else report.to_html)(output_path)
    print_message(flags.verbose, f"{report}\n\nWrote {flags.output}")


def _audit_model(flags: Flags) -> Report:
    if flags.calibrated or not flags.data:
        raise ValueError("--model needs --data, and cannot be combined with --calibrated.")
    saved = SavedModel(flags)
    data = saved.match_data(saved.load_audit_data(flags.data)).data
    description = f"the {[*data.parts][-1]} split" if data.held_out else "all samples"
    print_message(flags.verbose, f"Auditing {description}.")
    return saved.get_samples(data).call(audit, attack=None if flags.attack else False)


def _audit_predictions(flags: Flags) -> Report:
    # This imports pandas, which the audit of a model does not need.
    from keras_aradals.cli import predictions
    from keras_aradals.datasets.prediction_outputs import write_probabilities

    validate_choice("method", flags.method, METHODS)
    path = predictions.validate_output_path(flags, "calibrated") if flags.calibrated else None
    options = {"method": flags.method, "class_prior": parse_numbers(flags, "class_prior")}
    file = predictions.load_predictions(flags)
    samples = predictions.get_labelled_samples(file, flags)
    report = samples.call(audit)
    if path is not None:
        calibrator = samples.call(calibrate, unknown_label=None, groups=None, **options)
        batch_size = max(1, _CALIBRATION_BATCH_SCORES // file.scores[0].size)
        probabilities = calibrator.predict(file.scores, batch_size=batch_size, verbose=0)
        stale = write_probabilities(path, file, probabilities.reshape(file.scores.shape))
        message = (
            f"Wrote {path}. Its labelled rows fitted the calibrator, so they are not held out."
        )
        if stale:
            message += f"\nThese columns got the prefix uncalibrated_: {format_names(stale)}."
        print_message(flags.verbose, message)
    return report
