"""Every command's flags. This module does not import Keras, so the help appears at once.

To add a command, describe it here and write a module of its name with a function `run_command`,
which takes `Flags` and may return an exit status.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

# The values of a command's flags, as attributes.
Flags = SimpleNamespace
REQUIRED = object()
# An error gives 1, and many programs give 2 for an invalid command line.
DRIFT_EXIT_STATUS = 3


class Flag(NamedTuple):
    """`type` is the suffix of one of absl's `DEFINE_` functions."""

    type: str
    default: Any
    help: str


class Command(NamedTuple):
    summary: str
    flags: dict[str, Flag]


# A test compares these lists with the modules that implement them.
TRAINING_METHODS = (
    "vanilla, label_smoothing, focal, adals, aradals, aradals_of_ensemble, mixup, ccat"
)
POST_HOC_METHODS = "auto, temperature, margin_temperature, ensemble_temperature, isotonic"
ARCHITECTURES = "small_cnn, bn_cnn, narrow_cnn, dense, resnet29v2, wrn28_10, resnet101"
AUGMENTATION_TYPES = "tone, warp, filter, blur, noise, stripes, blend, patches, swap, gain, drop"
RESIZE_MODES = "stretch, crop, pad, fit, fit_bicubic"

VERBOSE = Flag("integer", 1, "0 is silent, 1 shows progress bars, 2 shows one line an epoch.")
_DATA_HELP = "An .npz file, a directory of images, or a name in tensorflow-datasets."
_ATTACK = Flag("boolean", True, "--noattack omits the metrics by robustness, and is much faster.")
_CLASS_PRIOR = Flag(
    "list", None, "The class distribution in deployment: 0.02 for class 1, or cat=0.7,dog=0.3."
)
_GROUPS = Flag("list", [], "Columns, or arrays of an .npz file, that define groups of samples.")
_IMAGE_FLAGS = {
    "pixel_range": Flag("list", None, "The model's values for black and white, as in -1,1."),
    "pixel_divisor": Flag("float", None, "A divisor for the inputs, instead of --pixel_range."),
    "resize_mode": Flag(
        "string",
        None,
        f"How image files are prepared: {RESIZE_MODES}. By default, as when `train` trained the "
        "model; or else fit in `train`, and stretch (as Keras's loader) in other commands.",
    ),
}
_LABEL_FLAGS = {
    "class_names": Flag(
        "list", None, "In the order of the outputs. By default, class_names.json beside the model."
    ),
    "task": Flag("string", None, "multiclass, multilabel or segmentation, if it is ambiguous."),
    "ignore_class": Flag("integer", None, "A value to skip in masks or multi-label rows."),
    "unknown_label": Flag("string", None, "The label of out-of-scope samples, which are errors."),
}
# `audit` and `decide` take one of these two sets of flags.
MODEL_FLAGS = {
    "model": Flag("string", None, "A .keras file."),
    "data": Flag("string", None, f"{_DATA_HELP} Its test split is used, if it has one."),
    **_IMAGE_FLAGS,
}
PREDICTION_FLAGS = {
    "predictions": Flag("string", None, "A CSV or .npz file of probabilities and labels."),
    "label_column": Flag("string", None, "Its true classes. By default label, y_true or similar."),
    "class_columns": Flag(
        "list", [], "Its scores, as names or as in 'p_*'. By default the columns that sum to 1."
    ),
    "logits": Flag("boolean", False, "It holds logits instead of probabilities."),
    "encoding": Flag("string", "utf-8-sig", "Its text encoding, such as cp1252 or utf-16."),
}
_RULE_FLAGS = {
    "max_error": Flag("float", None, "Fit a threshold with at most this error rate if accepted."),
    "min_precision": Flag("float", None, "Fit a threshold with this precision for class 1."),
    "min_recall": Flag("float", None, "Fit a threshold with this recall for class 1."),
    "costs": Flag(
        "list", None, "Minimise the cost, as in false_negative=20,false_positive=1,defer=2."
    ),
    "coverage": Flag("float", None, "Fit prediction sets that hold the true class at this rate."),
    "per_class": Flag("boolean", False, "--max_error and --coverage hold for each class."),
    "groups": _GROUPS,
    "class_prior": _CLASS_PRIOR,
    "threshold": Flag("string", None, "A .json file to save the fitted threshold to, or to load."),
    "sets": Flag("string", None, "A .json file to save the fitted sets to, or to load."),
}

COMMANDS = {
    "demo": Command(
        "Train on a subset of Fashion-MNIST with and without ARAdaLS, and compare.",
        {
            "output": Flag("string", "reliability.png", "The image file to write."),
            "epochs": Flag("integer", 40, "Epochs for each model."),
        },
    ),
    "train": Command(
        "Train and audit a calibrated single-label classifier. Run it again to resume.",
        {
            "data": Flag("string", REQUIRED, _DATA_HELP),
            "output": Flag("string", REQUIRED, "The directory for the model, history and report."),
            "model": Flag("string", "small_cnn", f"{ARCHITECTURES}, or a .keras file."),
            "method": Flag(
                "list",
                ["aradals"],
                f"Training: {TRAINING_METHODS}. Post-hoc: {POST_HOC_METHODS}. "
                "Commas combine them, as in aradals,auto.",
            ),
            "strength": Flag(
                "float", None, "The first method's smoothing, gamma, alpha or radius."
            ),
            "members": Flag("integer", 1, "The number of models in an ensemble."),
            "epochs": Flag("integer", 30, "Passes over the training data."),
            "batch_size": Flag("integer", 128, "Samples in a step."),
            "learning_rate": Flag("float", 2e-3, "Adam's initial rate, with cosine decay."),
            "augment": Flag("string", "none", "For the built-in models: none, flip or flip_shift."),
            "image_size": Flag("integer", None, "The side of decoded images. By default <= 224."),
            "validation_fraction": Flag("float", 0.1, "For data without a validation split."),
            "test_fraction": Flag("float", 0.1, "For data without a test split."),
            "num_bins": Flag(
                "integer", None, "ARAdaLS's bins: 10, or fewer for little validation data."
            ),
            "distort": Flag("boolean", False, "Add data augmentation to adals or aradals."),
            "distort_without": Flag("list", [], f"Types to exclude, of {AUGMENTATION_TYPES}."),
            **_IMAGE_FLAGS,
            "attack": _ATTACK,
            "seed": Flag("integer", 0, "Seeds the split, the weights and the shuffling."),
        },
    ),
    "audit": Command(
        "Test the calibration of a saved model, or of a file of predictions.",
        {
            **MODEL_FLAGS,
            **PREDICTION_FLAGS,
            **_LABEL_FLAGS,
            "groups": _GROUPS,
            "calibrated": Flag("string", None, "A CSV or .npz file for calibrated --predictions."),
            "method": Flag("string", "auto", f"The method for --calibrated: {POST_HOC_METHODS}."),
            "class_prior": _CLASS_PRIOR,
            "output": Flag("string", "report.html", "An .html or .json file."),
            "attack": _ATTACK,
        },
    ),
    "decide": Command(
        "Fit and save a threshold or prediction sets, or apply them to a file of predictions.",
        {
            **MODEL_FLAGS,
            **PREDICTION_FLAGS,
            **_LABEL_FLAGS,
            **_RULE_FLAGS,
            "output": Flag("string", None, "A CSV or .npz file for decisions on --predictions."),
        },
    ),
    "export": Command(
        "Write a saved model as the next version for TensorFlow Serving.",
        {
            "model": Flag("string", REQUIRED, "A .keras file."),
            "output": Flag("string", REQUIRED, "The model's base path, which holds its versions."),
            "data": Flag(
                "string", None, "Held-out samples. By default, the test split of `train`."
            ),
            **_LABEL_FLAGS,
            **_RULE_FLAGS,
            "monitor": Flag("string", None, "Fit a monitor, and save it to this .npz file."),
            "image_bytes": Flag("boolean", False, "Add a signature that takes JPEG and PNG files."),
            **_IMAGE_FLAGS,
            "warmup": Flag("string", None, "Data, as for audit, to take a warm-up request from."),
            "allow_nan": Flag("boolean", False, "The model imputes NaN inputs, so they are valid."),
        },
    ),
    "monitor": Command(
        f"Test new inputs or a server's outputs for drift (exit status {DRIFT_EXIT_STATUS}).",
        {
            "monitor": Flag("string", None, "A monitor's .npz file. --reference writes it."),
            "model": Flag("string", None, "A .keras file, for --reference and --data."),
            "reference": Flag("string", None, "Labelled data, as for audit, to fit a monitor on."),
            "data": Flag("string", None, "New inputs: a directory of images, or an .npz file."),
            "outputs": Flag("string", None, "A server's logged JSON responses, or an .npz file."),
            "false_alarms": Flag("float", 0.05, "The rate of false detections of drift."),
            "report": Flag("string", None, "A .json file to write the result to."),
            **_LABEL_FLAGS,
            **_IMAGE_FLAGS,
        },
    ),
}
