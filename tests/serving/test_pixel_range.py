import keras
import numpy as np
import pytest
from keras import layers

from keras_aradals.serving.pixel_range import resolve_pixel_range

RAW = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3)).astype("float32")
BRIGHT = 128 + RAW // 2
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def build_cnn(scaling=lambda x: x):
    inputs = keras.Input(RAW.shape[1:])
    hidden = layers.Conv2D(2, 3, trainable=False)(layers.ZeroPadding2D(3)(scaling(inputs)))
    # Only a scaling before the first weights says anything about the input.
    hidden = layers.Rescaling(1 / 255)(hidden)
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(hidden)))


def create_normalization(mean, deviation):
    return layers.Normalization(mean=mean, variance=np.square(deviation))


SCALINGS = {
    "to_unit": (lambda x: layers.Rescaling(1 / 255)(x), (0, 255)),
    "to_signed": (lambda x: layers.Rescaling(1 / 127.5, -1)(x), (0, 255)),
    "unit_to_signed": (lambda x: layers.Rescaling(2, -1)(x), (0, 1)),
    "arithmetic": (lambda x: layers.RandomFlip()(x) / 255 - 0.5, (0, 255)),
    "caffe": (keras.applications.resnet.preprocess_input, (0, 255)),
    "raw_moments": (lambda x: create_normalization(33.0, 78.0)(x), (0, 255)),
    "unit_moments": (lambda x: create_normalization(MEAN, DEVIATION)(x), (0, 1)),
    "both": (lambda x: create_normalization(MEAN, DEVIATION)(x / 255), (0, 255)),
    "none": (lambda x: x, None),
    "undone": (lambda x: layers.Rescaling(1 / 255)(x * 255), None),
    "sixteen_levels": (lambda x: x / 16, None),
    "their_moments": (lambda x: create_normalization(4.9, 6.0)(x), None),
    "twelve_bits": (lambda x: x / 4095, None),
    "not_adapted": (lambda x: layers.Normalization()(x), None),
    "not_linear": (lambda x: keras.ops.log1p(x) / 7, None),
}


def try_resolve_range(model, warmup=None):
    try:
        return resolve_pixel_range(None, model, RAW, None if warmup is None else np.float32(warmup))
    except ValueError as error:
        assert "Pass them, as in `pixel_range=(0, 255)`" in str(error)
        return None


@pytest.mark.once
@pytest.mark.parametrize("name", SCALINGS)
def test_pixel_range_model_scaling_is_inferred_or_refused(name):
    scaling, expected = SCALINGS[name]
    assert try_resolve_range(build_cnn(scaling)) == expected


@pytest.mark.once
@pytest.mark.parametrize(
    ("warmup", "expected"),
    [
        (RAW, (0, 255)),
        (RAW / 255, (0, 1)),
        (RAW * 0.0037, (0, 1)),
        (BRIGHT / 255, (0, 1)),
        (RAW / 127.5 - 1, (-1, 1)),
        (BRIGHT / 127.5 - 1, (-1, 1)),
        (RAW * 0.003 + 0.2, None),
        (RAW * 0, None),
        (RAW // 16, None),
        (RAW * 16, None),
        (RAW / 255 - 0.5, None),
        ((RAW / 255 - MEAN) / DEVIATION, None),
    ],
)
def test_pixel_range_warmup_batch_is_inferred_or_refused(warmup, expected):
    assert try_resolve_range(build_cnn(), warmup) == expected


@pytest.mark.once
def test_pixel_range_contradiction_is_refused():
    model = build_cnn(layers.Rescaling(1 / 255))
    with pytest.raises(ValueError, match=r"scales from \(0.0, 255.0\), but a `warmup` in"):
        resolve_pixel_range(None, model, RAW, RAW / 255)
    assert resolve_pixel_range([0, 1], model, RAW, RAW / 255) == (0, 1)
    with pytest.raises(ValueError, match="must lie in the pixel range"):
        resolve_pixel_range((0, 1), model, RAW, RAW)
    with pytest.raises(ValueError, match="uint8 input"):
        resolve_pixel_range((0, 1), model, RAW.astype("uint8"), None)
    for pixel_range in (255, (1, 0), (0, np.inf), ("0", "1")):
        with pytest.raises(ValueError, match="two finite numbers"):
            resolve_pixel_range(pixel_range, model, RAW, None)
