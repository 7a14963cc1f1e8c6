"""Labelled samples of a saved model or of a file of predictions, as arguments of a library call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_aradals.cli.commands import MODEL_FLAGS, PREDICTION_FLAGS, Flags
from keras_aradals.datasets import Split
from keras_aradals.tasks.batch import UNKNOWN_CLASS


class Samples:
    """`split` holds the inputs of `model`, or predictions if there is no model.

    Args:
        options: Further arguments of every call, which override those of `flags`.
    """

    def __init__(
        self,
        model: keras.Model | None,
        split: Split,
        flags: Flags,
        class_names: list[str] | None,
        **options: Any,
    ) -> None:
        self._model, self._split, self.class_names = model, split, class_names or None
        self._has_unknown_samples = split.labels.ndim == 1 and UNKNOWN_CLASS in split.labels
        self._options = {name: getattr(flags, name) for name in ("task", "ignore_class", "verbose")}
        self._options |= {"class_names": self.class_names, **options}
        if flags.ignore_class is not None and split.labels.ndim == 1:
            raise ValueError(
                "--ignore_class applies to masks and multi-label data. Received: one label for "
                "each sample. Remove those samples, or pass their label as --unknown_label."
            )
        if flags.unknown_label is not None and not self._has_unknown_samples:
            raise ValueError(
                "--unknown_label must be the label of some held-out single-label samples. "
                f"Received: {flags.unknown_label!r}, which none has."
            )

    def call[Result](self, function: Callable[..., Result], **options: Any) -> Result:
        """Call `audit`, `calibrate`, `Monitor` or a similar function on these samples.

        `unknown_label=None` drops the out-of-scope samples, and `groups=None` the groups.
        """
        split = self._split
        if self._has_unknown_samples and not options.setdefault("unknown_label", UNKNOWN_CLASS):
            split = split.part(split.labels != UNKNOWN_CLASS)
        options = self._options | {"groups": split.groups} | options
        options = {key: value for key, value in options.items() if value is not None}
        if self._model is None:
            return function(*split.arrays(), **options)
        return function(self._model, split.to_batches(), **options)


def check_source_flags(flags: Flags) -> None:
    """Require the flags of either a model or a file of predictions."""
    source = "model" if flags.predictions is None else "predictions"
    if getattr(flags, source) is None:
        raise ValueError("Pass --model and --data, or else --predictions. Received: neither.")
    for name, flag in (PREDICTION_FLAGS if source == "model" else MODEL_FLAGS).items():
        if getattr(flags, name) != flag.default:
            raise ValueError(f"--{name} cannot be combined with --{source}.")


def validate_suffix(flags: Flags, name: str, *suffixes: str) -> Path:
    """Return the flag `name` as a path, which must end in one of `suffixes`."""
    path = Path(getattr(flags, name)).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--{name} must end in {' or '.join(suffixes)}. Received: {path}.")
    return path


def parse_numbers(flags: Flags, name: str) -> Any:
    """Parse a list flag such as `0.1`, `0.7,0.3` or `cat=0.7,dog=0.3`, which may be unset."""
    if not (items := getattr(flags, name)):
        return None
    pairs = [item.rpartition("=") for item in items]
    try:
        values = [float(value) for _, _, value in pairs]
    except ValueError:
        values = []
    keys = [key.strip() for key, _, _ in pairs]
    if not values or (any(keys) and (not all(keys) or len(set(keys)) < len(keys))):
        raise ValueError(
            f"--{name} must be numbers, or distinct name=number pairs. Received: {','.join(items)}."
        )
    if any(keys):
        return dict(zip(keys, values, strict=True))
    return values if values[1:] else values[0]
