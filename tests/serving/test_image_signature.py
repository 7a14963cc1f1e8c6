import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_mlp, to_numpy
from keras import layers
from serving.images import create_photo, encode_image
from serving.loaders import read_warmup_requests, run_in_cpp, run_in_openvino, run_in_python

import keras_aradals as ka

pytestmark = pytest.mark.once
SIZE = (10, 14)
FILES = [
    encode_image(create_photo(64, 36, seed=seed), file_format)
    for seed, file_format in enumerate(["JPEG", "JPEG", "PNG"])
]


def build_cnn(shape, *first_layers):
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(4, 3), layers.GlobalMaxPooling2D(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(shape), *first_layers, *stack])


def load_with_keras(directory, **options):
    directory.mkdir()
    for index, contents in enumerate(FILES):
        (directory / f"{index}.jpg").write_bytes(contents)
    (images,) = keras.utils.image_dataset_from_directory(
        directory, None, image_size=SIZE, shuffle=False, **options
    )
    return images.numpy()


def test_image_signature_by_default_matches_keras_loader(tmp_path):
    model, x = build_cnn((*SIZE, 3)), load_with_keras(tmp_path / "images") / 127.5 - 1
    expected = to_numpy(model(x))
    directory = ka.export(model, tmp_path, list("abc"), image_bytes=True, warmup=x)
    response = run_in_cpp(directory, FILES, "image_bytes")
    np.testing.assert_allclose(response["probabilities"], expected.ravel(), atol=1e-5)
    assert response["class_name"] == ["abc"[index] for index in expected.argmax(axis=1)]
    np.testing.assert_allclose(run_in_openvino(directory, x)["probabilities"], expected, atol=1e-4)

    signature = tf.saved_model.load(str(directory)).signatures["image_bytes"]
    assert signature(**read_warmup_requests(directory)["image_bytes"])["class_id"].shape == (2,)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Image 1 .* is not a JPEG or PNG"):
        signature(image_bytes=tf.constant([FILES[0], b"a cat", FILES[1]]))


@pytest.mark.parametrize("layout", ["no_channels", "channels_first", "warmup", "image_size"])
def test_image_signature_each_layout_gets_its_pixels(layout, tmp_path):
    color_mode, options = "grayscale" if layout == "no_channels" else "rgb", {}
    x = load_with_keras(tmp_path / "images", color_mode=color_mode, crop_to_aspect_ratio=True)
    if layout == "no_channels":
        x, inputs = np.uint8(x[..., 0].round()), keras.Input(SIZE, dtype="uint8")
        images = layers.Reshape((*SIZE, 1))(inputs)
    elif layout == "channels_first":
        x, inputs = x.transpose(0, 3, 1, 2), keras.Input((3, *SIZE))
        images = layers.Permute((2, 3, 1))(inputs)
    else:
        images = inputs = keras.Input((None, None, 3))
        options = {layout: x if layout == "warmup" else SIZE}
    model = keras.Model(inputs, build_cnn(images.shape[1:], layers.Rescaling(1 / 255))(images))
    directory = ka.export(model, tmp_path, image_bytes=True, resize_mode="crop", **options)
    response = run_in_python(directory, "image_bytes", image_bytes=FILES)
    np.testing.assert_allclose(response["probabilities"], to_numpy(model(x)), atol=1e-5)


def test_image_signature_dynamic_size_uses_size_of_resizing_layer(tmp_path):
    model = build_cnn((None, None, 3), layers.Resizing(*SIZE), layers.Rescaling(1 / 255))
    directory = ka.export(model, tmp_path, image_bytes=True)
    response = run_in_python(directory, "image_bytes", image_bytes=FILES)
    expected = to_numpy(model(load_with_keras(tmp_path / "images")))
    np.testing.assert_allclose(response["probabilities"], expected, atol=1e-5)


def test_image_signature_invalid_arguments_are_refused(tmp_path):
    model = build_cnn((*SIZE, 3))
    for other_model, options, message in [
        (build_mlp(), {}, "one input, for grey or RGB images"),
        (build_cnn((8, 8, 5)), {}, "one input, for grey or RGB images"),
        (build_cnn((None, None, 3)), {}, "size of the training images"),
        (model, {"image_size": (8, 8)}, r"fit the model's \(10, 14\)"),
        (model, {"resize_mode": "strech"}, "Did you mean stretch"),
        (model, {"image_bytes": False}, "Add `image_bytes=True`"),
    ]:
        with pytest.raises(ValueError, match=message):
            ka.export(other_model, tmp_path, pixel_range=(0, 1), **{"image_bytes": True} | options)
