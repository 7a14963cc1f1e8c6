"""`calibrate` on masks: the NLL and mean IoU, or without --data its time and memory.

--data is an .npz file of images and binary masks, with `x_` and `y_` arrays for the splits `train`,
`val` and `test`, such as the nuclei of the 2018 Data Science Bowl (Caicedo et al., 2019) at 64
pixels. Without it, a small network gets random images of 512 x 512 pixels, with 21 classes.
"""

import resource
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array


def build_network(channel_count: int, num_columns: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, None, channel_count))
    skip = layers.Conv2D(8, 3, padding="same", activation="relu")(layers.Rescaling(1 / 255)(inputs))
    hidden = layers.Conv2D(16, 3, 2, "same", activation="relu")(skip)
    hidden = layers.UpSampling2D()(layers.Conv2D(16, 3, padding="same", activation="relu")(hidden))
    head = layers.Conv2D(num_columns, 1, activation="sigmoid" if num_columns == 1 else "softmax")
    return keras.Model(inputs, head(layers.Concatenate()([skip, hidden])))


def compute_weighted_loss(y_true: Any, y_pred: Any) -> Any:
    return ops.binary_crossentropy(y_true, y_pred) * (1 + 4 * y_true)


def compute_dice_loss(y_true: Any, y_pred: Any) -> Any:
    return keras.losses.dice(y_true, y_pred) + 0.1 * ops.binary_crossentropy(y_true, y_pred)


def compute_scores(probabilities: Array, masks: Array) -> list[float]:
    """Return the NLL and the mean IoU of binary masks."""
    nll = -np.log(np.where(masks, probabilities, 1 - probabilities).clip(1e-7)).mean(dtype=float)
    pairs = (((probabilities > 0.5) == k, masks == k) for k in (0, 1))
    return [float(nll), float(np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]))]


def print_quality(path: str) -> None:
    with np.load(path) as arrays:
        training, validation, (x, masks) = (
            [np.float32(arrays[f"{k}_{split}"]) for k in "xy"] for split in ("train", "val", "test")
        )
    for split in (training, validation):
        split[1] = split[1].reshape(*split[0].shape[:3], 1)
    masks, rows = masks.reshape(*x.shape[:3], 1), []
    losses = {"Cross-entropy": "bce", "Weighted": compute_weighted_loss, "Dice": compute_dice_loss}
    for name, loss in losses.items():
        model = build_network(x.shape[-1], 1)
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(*training, batch_size=8, epochs=4, verbose=0)
        methods = "temperature", "auto"
        models = [model, *(ka.calibrate(model, *validation, m, verbose=0) for m in methods)]
        scores = [compute_scores(m.predict(x, verbose=0), masks) for m in models]
        rows.append([name, *np.transpose(scores).ravel().tolist()])
    header = [f"{s}, {m}" for s in ("NLL", "Mean IoU") for m in ("before", "temperature", "`auto`")]
    common.print_table(["Loss", *header], rows)


def print_costs(image_count: int) -> None:
    model, random = build_network(3, 21), np.random.default_rng(0)
    images = random.integers(0, 256, (4, 512, 512, 3)).astype("float32")
    masks = model.predict_on_batch(images).argmax(axis=-1).astype("uint8")
    masks[:, :100] = random.integers(0, 21, masks[:, :100].shape)

    def iterate_batches() -> Iterator[tuple[Array, Array]]:
        return ((images, masks) for _ in range(image_count // len(images)))

    def get_peak_megabytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

    # `predict` itself would return 22 MB for each image.
    predict_seconds, _ = common.time_call(
        lambda: [model.predict_on_batch(x).shape for x, _ in iterate_batches()]
    )
    megabytes = get_peak_megabytes()
    seconds, _ = common.time_call(lambda: ka.calibrate(model, iterate_batches(), verbose=0))
    common.print_machine()
    common.print_table(
        ["Images", "Predicting, seconds", "`calibrate`, seconds", "Peak MB beyond predicting"],
        [[image_count, predict_seconds, seconds, get_peak_megabytes() - megabytes]],
    )


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--data", help="the .npz file of images and masks")
    parser.add_argument("--images", type=int, default=500, help="the number of random images")
    options = parser.parse_args()
    if options.data:
        print_quality(options.data)
    else:
        print_costs(options.images)


if __name__ == "__main__":
    main()
