"""The time to load images and predictions and to corrupt images, relative to other libraries.

It generates its data. The cases "corruptions" need the extra of that name.
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from timeit import Timer
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from PIL import Image

from benchmarks import common
from keras_aradals import datasets, shift
from keras_aradals.cli.predictions import read_prediction_file

RANDOM = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    function: Callable[[], Any]
    peer_name: str
    peer_function: Callable[[], Any]


def create_photo(width: int, height: int) -> Image.Image:
    """Return smooth shapes with noise, which JPEG compresses about as much as a photo."""
    shapes = Image.fromarray(RANDOM.integers(20, 236, (12, 16, 3), np.uint8))
    noise = RANDOM.integers(-12, 13, (height, width, 1))
    return Image.fromarray((shapes.resize((width, height)) + noise).astype(np.uint8))


def read_with_keras(root: Path, side: int, crop: bool) -> None:
    options = {"crop_to_aspect_ratio": crop, "shuffle": False, "verbose": False}
    for _ in keras.utils.image_dataset_from_directory(root, image_size=(side, side), **options):
        pass


def create_image_cases(directory: Path) -> Iterator[Case]:
    for width, height, counts in ((64, 64, (500, 10_000)), (500, 375, (100, 1_000))):
        file = io.BytesIO()
        create_photo(width, height).save(file, "JPEG", quality=90)
        for count in counts:
            root = directory / f"{width}-{count}"
            for index in range(count):
                (root / str(index % 10)).mkdir(parents=True, exist_ok=True)
                (root / str(index % 10) / f"{index}.jpg").write_bytes(file.getvalue())
            for mode in ("stretch", "fit"):
                load = partial(datasets.load, root, verbose=0, resize_mode=mode)
                peer = partial(read_with_keras, root, min(height, 224), mode == "fit")
                yield Case(f"{count:,} JPEGs of {width} x {height}, {mode}", load, "Keras", peer)


def read_with_numpy(path: Path) -> Any:
    return dict(np.load(path))


def create_array_cases(directory: Path) -> Iterator[Case]:
    path = directory / "arrays.npz"
    for count in (1_000, 100_000):
        np.savez(path, x=np.ones((count, 32, 32, 3), np.uint8), y=np.arange(count) % 10)
        load, peer = partial(datasets.load, path), partial(read_with_numpy, path)
        yield Case(f".npz of {count:,} images", load, "NumPy", peer)


def create_prediction_cases(directory: Path) -> Iterator[Case]:
    table_path, npz_path = directory / "predictions.csv", directory / "predictions.npz"
    for thousands, num_classes, dialect in (
        (1, 10, {}),
        (500, 10, {}),
        (100, 10, {"sep": ";", "decimal": ","}),
        (10, 1000, {}),
    ):
        p = RANDOM.dirichlet(np.ones(num_classes), 1000).astype(np.float32)
        frame = pd.DataFrame(p).add_prefix("p_").assign(label=p.argmax(axis=1))
        header, rows = frame.to_csv(**dialect).split("\n", 1)
        table_path.write_text(f"{header}\n{rows * thousands}")
        size = f"{thousands},000 x {num_classes:,} predictions"
        name = f"CSV of {size}" + (", decimal commas" if dialect else "")
        peer = partial(pd.read_csv, table_path, **dialect)
        yield Case(name, partial(read_prediction_file, table_path), "pandas", peer)
        if not dialect:
            p = np.tile(p, (thousands, 1))
            np.savez(npz_path, probabilities=p, labels=p.argmax(axis=1))
            read, peer = partial(read_prediction_file, npz_path), partial(read_with_numpy, npz_path)
            yield Case(f".npz of {size}", read, "NumPy", peer)


def create_corruption_cases(_: Path) -> Iterator[Case]:
    import imagecorruptions

    def corrupt_images(x: Any) -> None:
        source = shift.generated(x, np.zeros(len(x)))
        for name in source.types:
            list(source.batches(name, 3))

    def corrupt_with_peer(x: Any) -> None:
        for name in shift.MAIN_TYPES:
            np.stack([imagecorruptions.corrupt(image, 3, name) for image in x])

    for side, count in ((32, 20), (32, 1000), (224, 10)):
        x = np.stack([create_photo(side, side) for _ in range(count)])
        name = f"15 corruptions of {count:,} images of {side} pixels"
        peer = partial(corrupt_with_peer, x)
        yield Case(name, partial(corrupt_images, x), "imagecorruptions", peer)


CASES = {
    "images": create_image_cases,
    "arrays": create_array_cases,
    "predictions": create_prediction_cases,
    "corruptions": create_corruption_cases,
}


def measure_case(case: Case, repeats: int) -> list[Any]:
    """Return a table row with the median and the range of interleaved runs."""
    timers = Timer(case.function), Timer(case.peer_function)
    seconds = np.array([[timer.timeit(1) for timer in timers] for _ in range(repeats)])
    low, median, high = np.quantile(seconds[:, 0] / seconds[:, 1], [0, 0.5, 1])
    ratio = f"{median:.2f} ({low:.2f} to {high:.2f})"
    return [case.name, f"{np.median(seconds[:, 0]):.3f}", case.peer_name, ratio]


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        cases = (case for name in options.cases for case in CASES[name](Path(directory)))
        rows = [measure_case(case, options.repeats) for case in cases]
    common.print_machine()
    common.print_table(["Input", "Seconds", "Peer", "Time over the peer's"], rows)


if __name__ == "__main__":
    main()
