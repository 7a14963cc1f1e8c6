"""An ensemble trained in one `fit()`, against independent runs: time, and how members differ."""

import functools
import itertools

import keras
import numpy as np

import keras_aradals as ka
from benchmarks import common
from benchmarks.fit_timing import measure_epoch_seconds
from keras_aradals import datasets
from keras_aradals.cli.recipes import compile_model


def main() -> None:
    parser = common.create_parser(__doc__)
    parser.add_argument("--members", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--samples", type=int, default=10_000)
    arguments = parser.parse_args()
    splits, epochs = datasets.load(arguments.data), arguments.epochs
    train_split, validation_split = splits.training_pair(0.1, 0)
    x, y = train_split.sample(arguments.samples).arrays()
    validation_data = validation_split.sample(arguments.samples // 5).arrays()
    x_test, y_test = (splits.held_out or parser.error("The data needs a test split.")).arrays()
    independent_members, joint_members = (
        [common.build_small_cnn(x, y, epochs, seed) for seed in range(arguments.members)]
        for _ in range(2)
    )
    ensemble = ka.Ensemble(joint_members)
    step_count = epochs * -(-len(x) // common.BATCH_SIZE)
    compile_model(ensemble, step_count, keras.losses.SparseCategoricalCrossentropy())

    def fit_model(model: keras.Model, timer: keras.callbacks.Callback) -> None:
        callbacks = [ka.ARAdaLS(), timer]
        model.fit(x, y, common.BATCH_SIZE, epochs, 0, callbacks, validation_data=validation_data)

    fits = [functools.partial(fit_model, model) for model in (ensemble, *independent_members)]
    epoch_seconds, rows = measure_epoch_seconds(fits), []
    for name, members, seconds in (
        ("Independent runs", independent_members, epoch_seconds[1:].sum()),
        ("One fit", joint_members, epoch_seconds[0].sum()),
    ):
        runs = [ka.Ensemble([member]).predict(x_test, 512, verbose=0) for member in members]
        pairs = itertools.combinations([run.argmax(axis=1) for run in runs], 2)
        disagreement = np.mean([first != second for first, second in pairs])
        mean = np.mean(runs, axis=0)
        accuracy = np.mean(mean.argmax(axis=1) == y_test)
        ece = float(ka.metrics.ExpectedCalibrationError()(y_test, mean))
        rows.append([name, seconds, disagreement, ka.prediction_variance(runs), accuracy, ece])
    common.print_machine()
    common.print_table(["Members", "Seconds", "Disagreement", "Variance", "Accuracy", "ECE"], rows)
    print("Seconds of each epoch, joint and independent:", *epoch_seconds.round(1), sep="\n")


if __name__ == "__main__":
    main()
