"""The flags for a model's pixel range, and inferring that range from labelled samples."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from keras_aradals.cli.class_order import is_more_accurate
from keras_aradals.cli.commands import Flags
from keras_aradals.data.images import RAW_RANGE, SIGNED_RANGE, UNIT_RANGE, PixelRange
from keras_aradals.models.logits import Logits
from keras_aradals.utils.types import Array
from keras_aradals.utils.validation import validate_positive_float

COMMON_RANGES = (RAW_RANGE, UNIT_RANGE, SIGNED_RANGE)
PROBE_BATCH_SIZE = 64
# A range is implausible if its NLL is near chance level and this many times the best one.
_MAX_NLL_RATIO = 3
_IMAGENET_MEAN = np.array([123.68, 116.78, 103.94], np.float32)
_IMAGENET_STD = np.array([58.4, 57.12, 57.38], np.float32)


def format_range(pixel_range: PixelRange) -> str:
    return f"[{pixel_range[0]:g}, {pixel_range[1]:g}]"


def parse_range(flags: Flags, data_range: PixelRange | None = RAW_RANGE) -> PixelRange | None:
    """Return the model's range as `--pixel_range` or `--pixel_divisor` states it, if one does."""
    if flags.pixel_divisor is not None:
        if flags.pixel_range:
            raise ValueError("Pass only one of --pixel_range and --pixel_divisor. Received: both.")
        divisor = validate_positive_float("pixel_divisor", flags.pixel_divisor)
        low, high = data_range or RAW_RANGE
        return low / divisor, high / divisor
    if not flags.pixel_range:
        return None
    try:
        low, high = map(float, flags.pixel_range)
    except ValueError:
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ValueError(
            "--pixel_range must be two numbers, the lower first. "
            f"Received: {','.join(flags.pixel_range)}."
        )
    if data_range is None:
        raise ValueError(
            "--pixel_range needs images with pixels in [0, 255], [0, 1] or [-1, 1]. "
            "Omit it to pass the data to the model unchanged."
        )
    return low, high


def rescale_pixels(x: Array, source: PixelRange, target: PixelRange) -> Array:
    if source == target:
        return x
    divisor = (source[1] - source[0]) / (target[1] - target[0])
    return x.astype(np.float32) / np.float32(divisor) + np.float32(target[0] - source[0] / divisor)


class RangeProbe:
    """A model's log-probabilities on the images `x`, whose pixels lie in the range `source`."""

    def __init__(
        self, logits_model: Logits, x: Array, source: PixelRange, candidates: Sequence[PixelRange]
    ) -> None:
        self._model, self._x, self._source, self._candidates = logits_model, x, source, candidates

    @functools.cached_property
    def outputs(self) -> dict[PixelRange, Array]:
        return {target: self._predict(target) for target in self._candidates}

    def _predict(self, target: PixelRange, scale: Callable[[Array], Array] = np.asarray) -> Array:
        # One batch is converted at a time, because all samples as floats can take gigabytes.
        batches = np.split(self._x, range(PROBE_BATCH_SIZE, len(self._x), PROBE_BATCH_SIZE))
        inputs = (scale(rescale_pixels(batch, self._source, target)) for batch in batches)
        return special.log_softmax(np.concatenate([*map(self._model.predict_batch, inputs)]), 1)

    def infer_range(self, y: Array, are_images: bool, will_train: bool) -> PixelRange:
        """Return the only candidate that no other significantly beats on the labels `y`."""
        correct = {key: values.argmax(axis=1) == y for key, values in self.outputs.items()}
        nll = {key: _compute_nll(values, y) for key, values in self.outputs.items()}
        # A lower NLL alone does not count: that would choose the range with the best calibration.
        masks = correct.values()
        keys = [key for key in nll if not any(is_more_accurate(m, correct[key]) for m in masks)]
        chance_nll = np.log(self._model.task.num_classes)
        max_nll = max(0.9 * chance_nll, _MAX_NLL_RATIO * min(nll[key] for key in keys))
        plausible = [key for key in keys if nll[key] <= max_nll]
        # Floats are probably preprocessed already, and rows of bytes may not be pixels.
        if self._source in plausible and not (are_images and self._x.dtype.kind in "iu"):
            return self._source
        if will_train:
            # An untrained model that does not scale its inputs has a high NLL on raw pixels.
            is_unscaled = nll[RAW_RANGE] > 1.5 * nll[UNIT_RANGE]
            return UNIT_RANGE if is_unscaled and UNIT_RANGE in plausible else plausible[0]
        best = max(plausible, key=lambda key: correct[key].mean())
        self._check_other_scalings(y, correct[best], nll[best])
        if len(plausible) > 1:
            results = [f"{hits.mean():.0%} on {format_range(key)}" for key, hits in correct.items()]
            raise ValueError(
                f"The model's pixel range is ambiguous: its accuracy on {len(y)} samples is "
                f"{', '.join(results)}. Pass the range of its training, as in --pixel_range=0,1."
            )
        return best

    def _check_other_scalings(self, y: Array, correct: Array, nll: float) -> None:
        """Refuse a model that is more accurate with a scaling that the commands do not apply."""
        images = (rescale_pixels(image, self._source, RAW_RANGE) for image in self._x)
        means, variances = np.array([(image.mean(), image.var()) for image in images], np.float32).T
        mean, std = means.mean(), np.sqrt(means.var() + variances.mean()) or 1
        scalings: dict[str, Callable[[Array], Array]] = {
            "pixels in [-0.5, 0.5]": lambda x: x / np.float32(255) - 0.5,
            "standardised pixels": lambda x: (x - mean) / std,
        }
        if self._x.shape[-1] == 3:
            scalings["ImageNet's standardisation"] = lambda x: (x - _IMAGENET_MEAN) / _IMAGENET_STD
            scalings["centred BGR pixels"] = lambda x: (x - _IMAGENET_MEAN)[..., [2, 1, 0]]
        outputs = {name: self._predict(RAW_RANGE, scale) for name, scale in scalings.items()}
        name = max(outputs, key=lambda name: np.sum(outputs[name].argmax(axis=1) == y))
        other_correct = outputs[name].argmax(axis=1) == y
        # Weak evidence is enough if the NLL agrees.
        significance = 0.2 if _compute_nll(outputs[name], y) < nll else 0.01
        if is_more_accurate(other_correct, correct, significance):
            raise ValueError(
                f"The model's accuracy is {other_correct.mean():.0%} on {name}, and "
                f"{correct.mean():.0%} on the best common range. Pass --pixel_range, move the "
                "scaling into the model, or save the scaled inputs as .npz."
            )


def _compute_nll(log_probabilities: Array, y: Array) -> float:
    return -log_probabilities[np.arange(len(y)), y].mean()
