"""Writing a model in the layout of TensorFlow Serving."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_aradals.data.class_names import get_class_names, validate_class_names
from keras_aradals.data.images import RESIZE_MODES
from keras_aradals.decisions import PredictionSets, Threshold
from keras_aradals.models.logits import Logits
from keras_aradals.monitoring.monitor import Monitor
from keras_aradals.serving.image_input import ImageInput, create_example_files
from keras_aradals.serving.inputs import RequestInputs
from keras_aradals.serving.network import ServingNetwork
from keras_aradals.serving.probe import check_agreement, run_probe
from keras_aradals.serving.versions import publish_version, validate_base_path
from keras_aradals.utils.text import print_message
from keras_aradals.utils.types import FilePath
from keras_aradals.utils.validation import validate_choice

# Above this count for one sample, the probabilities of a mask are served only on request.
_MAX_DEFAULT_PROBABILITIES = 100_000
_METADATA_VERSION = 1


def export(
    model: keras.Model,
    path: FilePath,
    class_names: Sequence[str] | None = None,
    *,
    threshold: Threshold | None = None,
    sets: PredictionSets | None = None,
    monitor: Monitor | None = None,
    image_bytes: bool = False,
    pixel_range: tuple[float, float] | None = None,
    resize_mode: str = "stretch",
    image_size: tuple[int, int] | None = None,
    warmup: Any = None,
    probabilities: bool | None = None,
    allow_nan: bool | None = None,
    from_logits: bool | None = None,
    task: str | None = None,
    verbose: int = 1,
) -> Path:
    """Write a SavedModel to the next unused `path/<version>/`, atomically.

    Its `serving_default` takes a batch of what `model.predict` takes, so a KerasHub model gets raw
    images or strings. It returns `probabilities`, `class_id`, `confidence`, `valid` and, with
    names, `class_name`. The version appears only if a stock CPU server has all its operations, and
    a test request gives what the model gives.

    Args:
        model: A plain, calibrated or ensemble classifier, on any backend.
        path: The model's base path for TensorFlow Serving, which is a local directory.
        class_names: One name for each class, or for each label of a multi-label model.
        threshold: The result of `choose_threshold` for this model. It sets `class_id`, and adds the
            output `accepted`, or `is_positive` for a precision or a recall.
        sets: The result of `prediction_sets` for this model. It adds the output `prediction_set`.
        monitor: A `Monitor` of this model. It adds the output `ood_score`, and those that
            `Monitor.check_outputs` reads.
        image_bytes: Whether to add the signature `image_bytes`, whose input of that name takes
            JPEG or PNG files of any size.
        pixel_range: For `image_bytes`, the values that the model takes for black and white. It is
            needed unless the model's first layers or `warmup` show them.
        resize_mode: For `image_bytes`: "stretch", "crop" or "pad", as Keras's
            `image_dataset_from_directory` prepares images, or the command line's "fit" or
            "fit_bicubic".
        image_size: For `image_bytes`, the height and width of the training images, if the model's
            input leaves them open. By default, those of `warmup` or of the model's `Resizing`.
        warmup: A batch of real inputs. The first 8 are the test request, which the server also
            runs when it loads the model.
        probabilities: Whether to serve the output `probabilities`. By default it is left out only
            for masks with over 100,000 of them in a sample.
        allow_nan: Whether inputs may hold NaN or infinite values, for a model that imputes them.
            Otherwise such a sample gets `valid=False` and no decision. By default they may if the
            inputs on which `threshold`, `sets` or `monitor` was fitted did.
        from_logits: Overrides what the compiled loss or the last activation implies.
        task: "multiclass", "multilabel" or "segmentation". By default it is that of `threshold`,
            `sets` or `monitor`, or else it is inferred.
        verbose: 0 hides the line that names the oldest server for the export.

    Returns:
        The new version's directory.
    """
    # These import TensorFlow, which the other backends need for nothing else.
    from keras_aradals.serving import operations, signatures, smoke_test
    from keras_aradals.serving.response import ResponseBuilder
    from keras_aradals.serving.warmup import write_warmup_requests

    _check_image_arguments(image_bytes, pixel_range, resize_mode, image_size)
    _check_types(threshold, sets, monitor)
    rules = [rule for rule in (threshold, sets) if rule is not None]
    profile = None if monitor is None else monitor.profile
    task = task or next((source.task.name for source in (*rules, profile) if source), None)
    logits_model, class_names = Logits(model, from_logits, task), validate_class_names(class_names)
    base_path, inputs = validate_base_path(path), RequestInputs(model, warmup)
    if monitor is not None:
        monitor.check_fingerprint(model)
    if allow_nan is None:
        allow_nan = any(rule.allows_nonfinite_inputs for rule in rules)
        allow_nan |= profile is not None and profile.metadata.allow_nan

    probe = run_probe(logits_model, inputs, allow_nan)
    get_class_names(class_names, logits_model.task.num_names)
    sources = [rule.check_model(model, logits_model.task, class_names) for rule in rules]
    keys = ["logits" if source is model else "uncalibrated_logits" for source in sources]
    network = ServingNetwork(
        logits_model, probe.network_inputs, profile, "uncalibrated_logits" in keys
    )
    if probabilities is None:
        is_large = logits_model.output_size > _MAX_DEFAULT_PROBABILITIES
        probabilities = not (logits_model.task.has_positions and is_large)
    response_builder = ResponseBuilder(
        class_names,
        list(zip(rules, keys, strict=True)),
        None if profile is None else profile.id,
        allow_nan,
        probabilities,
    )
    requests, image_input = {}, None
    if probe.rows is not None:
        requests[signatures.DEFAULT_SIGNATURE] = inputs.create_request(probe.rows)
    if image_bytes:
        image_input = ImageInput.from_model(model, inputs, image_size, pixel_range, resize_mode)
        requests[signatures.IMAGE_SIGNATURE] = {signatures.IMAGE_SIGNATURE: create_example_files()}

    base_path.mkdir(parents=True, exist_ok=True)
    # The server ignores a directory whose name is not a number.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=base_path) as temporary_directory:
        directory = signatures.write_saved_model(
            network, inputs, image_input, response_builder, Path(temporary_directory)
        )
        operations.adapt_to_server(directory)
        responses = smoke_test.run_requests(directory, requests)
        if probe.rows is not None:
            check_agreement(responses[signatures.DEFAULT_SIGNATURE], logits_model, probe)
        server_version = operations.MIN_SERVER_VERSION
        (assets := directory / "assets.extra").mkdir()
        metadata = {"format_version": _METADATA_VERSION, "min_server_version": server_version}
        (assets / "aradals.json").write_text(json.dumps(metadata), encoding="utf-8")
        if warmup is not None:
            write_warmup_requests(requests, assets / "tf_serving_warmup_requests")
        directory = publish_version(directory, base_path)
    print_message(verbose, f"Wrote {directory}, for TensorFlow Serving {server_version} or newer.")
    return directory


def _check_image_arguments(
    image_bytes: bool, pixel_range: Any, resize_mode: str, image_size: Any
) -> None:
    validate_choice("resize_mode", resize_mode, RESIZE_MODES)
    is_default = pixel_range is None and image_size is None and resize_mode == "stretch"
    if not (image_bytes or is_default):
        raise ValueError(
            "`pixel_range`, `resize_mode` and `image_size` apply only to image files, since arrays "
            f"reach the model as they are. Received: {pixel_range=}, {resize_mode=}, "
            f"{image_size=}. Add `image_bytes=True`, or leave them out."
        )


def _check_types(threshold: Any, sets: Any, monitor: Any) -> None:
    for name, value, expected_type in (
        ("threshold", threshold, Threshold),
        ("sets", sets, PredictionSets),
        ("monitor", monitor, Monitor),
    ):
        if value is not None and not isinstance(value, expected_type):
            raise TypeError(
                f"`{name}` must be a `{expected_type.__name__}`. Received: {value!r:.100}. "
                f"Read a file with `{expected_type.__name__}.load`."
            )
