import struct
import unicodedata
import zlib

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

from keras_aradals import datasets
from keras_aradals.datasets.directories import load_unlabelled_directory
from keras_aradals.datasets.images import PILLOW_FIT, ImageOptions

pytestmark = pytest.mark.once
RED = Image.new("RGB", (8, 8), (200, 0, 0))


def write_images(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(root / name, None if "." in name else "PNG", exif=image.getexif())
    return root


def write_splits(root, *directories):
    """One image of each of two classes in the first directory, two in the second, and so on."""
    names = [
        f"{directory}/{name}/{number}.png"
        for index, directory in enumerate(directories)
        for name in ("cat", "dog")
        for number in range(index + 1)
    ]
    return write_images(root, dict.fromkeys(names, RED))


def test_load_fit_mode_normalises_any_image(tmp_path):
    rotated = Image.fromarray(np.uint8(255 * (np.indices((8, 8))[1] < 4)))
    rotated.getexif()[0x0112] = 6
    cafe = unicodedata.normalize("NFD", "café")
    images = {
        f"{cafe}/a.PNG": RED,
        f"{cafe}/b.png": Image.new("RGBA", (8, 8), (9, 9, 9, 0)),
        f"{cafe}/more/c é.GIF": RED.resize((16, 12)).convert("P", palette=Image.Palette.ADAPTIVE),
        "train/d.JPEG": Image.new("L", (8, 8), 90),
        "train/e.png": np.full((8, 8), 0x8000, np.uint16),
        "train/f.tif": RED.convert("CMYK"),
        "train/g.png": rotated,
        ".ipynb_checkpoints/h.png": RED,
    }
    write_images(tmp_path, images)
    for name in (".DS_Store", "train/Thumbs.db", "train/._d.JPEG"):
        (tmp_path / name).write_text("stray")
    splits = datasets.load(tmp_path, resize_mode="fit")
    x, y = splits.train.arrays()
    assert splits.class_names == ["café", "train"] and y.tolist() == [0, 0, 0, 1, 1, 1, 1]
    red, white = [200, 0, 0], [255] * 3
    assert x[:, 0, 7].tolist() == [red, white, red, [90] * 3, [128] * 3, red, white]
    (tmp_path / "train/broken.jpg").write_text("not an image")
    with pytest.raises(ValueError, match=r"broken\.jpg cannot be read"):
        datasets.load(tmp_path)


def test_load_skipped_files_are_counted(tmp_path):
    names = ["data/cat/a.jpe", "data/cat/b.jp2", "data/cat/c", "data/dog/d.png", "far/e.png"]
    write_images(tmp_path, dict.fromkeys([*names, "data/loose.png"], RED))
    root = tmp_path / "data"
    (root / "dog/linked").symlink_to(tmp_path / "far")
    (tmp_path / "far/circle").symlink_to(root)
    (root / "dog/gone").symlink_to(tmp_path / "nowhere")
    (root / "dog/photo.heic").write_text("unknown")
    (root / "emu").mkdir()
    with pytest.warns() as caught:
        assert datasets.load(root).train.labels.tolist() == [0, 0, 0, 1, 1]
    unread, loose = (str(warning.message) for warning in caught)
    assert "(3): dog/gone, dog/photo.heic, emu." in unread and "(1): loose.png" in loose


def test_load_unlabelled_linked_images_count_once(tmp_path):
    write_images(tmp_path, dict.fromkeys(["a.png", "monday/noon/b.png", "__MACOSX/c.png"], RED))
    for link, target in {"latest": "monday", "monday/up": "", "monday/noon/up": ""}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "photo.heic").write_text("unknown")
    with pytest.warns(match=r"\(1\): photo.heic"):
        x, _ = load_unlabelled_directory(tmp_path, ImageOptions((4, 4, 3), "fit"), 0).arrays()
    assert x.shape == (2, 4, 4, 3) and (x == (200, 0, 0)).all()


def test_load_mixed_decoders_keep_file_order(tmp_path):
    photos = {
        f"{n // 100}/{n:03}.{'bmp' if n % 2 else 'png'}": Image.new(
            "L", (130 + 400 * (n % 3), 130), n
        )
        for n in range(140)
    }
    x, y = datasets.load(write_images(tmp_path, photos), (8, 8, 1)).train.arrays()
    assert x[:, 4, 4, 0].tolist() == list(range(140)) and y.tolist() == [0] * 100 + [1] * 40
    truncated = tmp_path / "1/135.bmp"
    truncated.write_bytes(truncated.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"135\.bmp cannot be read"):
        datasets.load(tmp_path)


@pytest.mark.parametrize(
    ("directories", "sizes"),
    [
        (["training_set", "test_set"], {"train": 2, "test": 4}),
        (["val", "test"], {"validation": 2, "test": 4}),
        (["train", "dev", "test"], {"train": 2, "validation": 4, "test": 6}),
        (["TrainData", "val2017", "pets-testset"], {"train": 2, "validation": 4, "test": 6}),
        (["Testing"], {"test": 2}),
    ],
)
def test_load_usual_split_names_are_recognised(tmp_path, directories, sizes):
    splits = datasets.load(write_splits(tmp_path, *directories))
    assert {name: len(split) for name, split in splits.parts.items()} == sizes
    assert splits.class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    "directories", [["fold1", "fold2"], ["holdout", "train"], ["dev", "train", "val"]]
)
def test_load_ambiguous_splits_raises(tmp_path, directories):
    with pytest.raises(ValueError, match=f"classes or splits. Received: {', '.join(directories)}"):
        datasets.load(write_splits(tmp_path, *directories))


def test_load_splits_without_classes_are_not_classes(tmp_path):
    with pytest.raises(ValueError, match=r"classes or splits. Received: test, train"):
        datasets.load(write_images(tmp_path / "flat", {"train/a.png": RED, "test/b.png": RED}))
    write_images(write_splits(tmp_path / "contest", "train"), {"test/unlabelled.png": RED})
    with pytest.warns(match="test/unlabelled.png"):
        assert list(datasets.load(tmp_path / "contest").parts) == ["train"]


@pytest.mark.parametrize(
    ("suffix", "dtype", "full_scale", "expected"),
    [
        ("png", "uint16", 4096, 4095),
        ("tif", "uint16", 1024, 1023),
        ("tif", "int32", 256, 255),
        ("tif", "float32", 1, 1),
        ("tif", "float32", 65536, 65535),
    ],
)
def test_load_high_bit_depth_uses_one_scale(tmp_path, suffix, dtype, full_scale, expected):
    fractions = {"a/1": 0.125, "a/2": 0.75, "b/3": 0.5}
    write_images(
        tmp_path,
        {f"{n}.{suffix}": np.full((4, 4), s * full_scale, dtype) for n, s in fractions.items()},
    )
    splits = datasets.load(tmp_path)
    assert splits.max_pixel_value == expected
    assert splits.train.arrays()[0][:, 0, 0, 0].tolist() == [
        32,
        192,
        128,
    ]


def test_load_given_scale_applies_to_darker_images(tmp_path):
    write_images(tmp_path, dict.fromkeys(["a/1.png", "b/2.png"], np.full((4, 4), 512, np.uint16)))
    assert (datasets.load(tmp_path, max_pixel_value=4095).train.arrays()[0] == 32).all()
    with pytest.raises(ValueError, match=r"must lie in \[0, 255\]"):
        datasets.load(tmp_path, max_pixel_value=255)


@pytest.mark.parametrize(
    ("outlier", "message"), [(-1000, "from -1000"), (np.nan, "nan"), (65535, "nearly black")]
)
def test_load_inconsistent_scales_raises(tmp_path, outlier, message):
    values = {"a/1.tif": 4000, "a/2.tif": 3000, "b/3.tif": outlier}
    write_images(
        tmp_path, {name: np.full((4, 4), value, "float32") for name, value in values.items()}
    )
    with pytest.raises(ValueError, match=message):
        datasets.load(tmp_path)


def test_load_12_bit_colour_raises(tmp_path):
    def create_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    header = create_chunk(b"IHDR", struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0))
    pixel = create_chunk(b"IDAT", zlib.compress(struct.pack(">B3H", 0, 4000, 2000, 10)))
    write_images(tmp_path, {"a/1.png": RED, "b/2.png": RED})
    (tmp_path / "b/2.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + pixel + create_chunk(b"IEND", b"")
    )
    with pytest.raises(ValueError, match="Colour images of 16 bits"):
        datasets.load(tmp_path)


@pytest.mark.parametrize("resize_mode", ["stretch", "crop"])
def test_load_keras_modes_match_keras_loader(tmp_path, resize_mode):
    random = np.random.default_rng(0)
    rotated = Image.fromarray(random.integers(0, 256, (18, 32, 3), np.uint8))
    rotated.getexif()[0x0112] = 6
    transparent = random.integers(0, 256, (9, 7, 4), np.uint8)
    write_images(tmp_path, {"a/1.jpg": rotated, "b/2.png": transparent, "b/3.bmp": rotated})
    options = {"crop_to_aspect_ratio": resize_mode == "crop", "shuffle": False, "verbose": False}
    batches = keras.utils.image_dataset_from_directory(tmp_path, image_size=(8, 8), **options)
    expected, labels = next(batches.as_numpy_iterator())
    x, y = datasets.load(tmp_path, (8, 8, 3), resize_mode=resize_mode).train.arrays()
    assert np.abs(x - expected).max() <= 0.5 and y.tolist() == labels.tolist()


def test_load_released_resize_mode_keeps_pillow_pixels(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8)
    write_images(tmp_path, {"a/1.jpg": image, "b/2.png": image})
    x, _ = datasets.load(tmp_path, (8, 8, 3), resize_mode=PILLOW_FIT).train.arrays()
    for path, result in zip(sorted(tmp_path.glob("*/*")), x, strict=True):
        with Image.open(path) as file:
            file.draft(None, (8, 8))
            np.testing.assert_array_equal(result, ImageOps.fit(file, (8, 8)))


def test_load_unknown_label_directory_is_not_a_class(tmp_path):
    write_images(write_splits(tmp_path, "train", "test"), {"test/beyond/a.png": RED})
    splits = datasets.load(tmp_path, unknown_label="beyond")
    assert splits.class_names == ["cat", "dog"] and splits.test.labels.tolist() == [-1, 0, 0, 1, 1]
    with pytest.raises(ValueError, match=r"'beyond', which .* lacks"):
        datasets.load(tmp_path)
