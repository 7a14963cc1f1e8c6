"""The audit's rejection rates on simulated models, and the manual's picture of a rare class.

The simulations need no data. `--table` takes a CSV of numbers whose last column is 0 or 1, such
as the mammography table of Woods and others (1993).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, special

import keras_aradals as ka
from benchmarks import common
from keras_aradals.utils.types import Array

_IMAGE_SIZE = 16


@dataclass(frozen=True)
class Simulation:
    """A model whose true logits are normal, with the standard deviation `scale` around `means`.

    Attributes:
        correlation: The correlation of the label noise within a sample: of the labels, or of all
            of an image's pixels. The remaining noise of an image is smooth.
    """

    scale: float
    means: tuple[float, ...]
    task: str = "multiclass"
    num_groups: int = 0
    correlation: float = 0.0
    sizes: tuple[int, int] = (300, 3000)

    def _sample_normal(self, generator: np.random.Generator, count: int, width: int) -> Array:
        if self.task != "segmentation":
            return generator.standard_normal((count, width))
        noise = generator.standard_normal((count, _IMAGE_SIZE, _IMAGE_SIZE, width))
        noise = ndimage.gaussian_filter(noise, (0, 2, 2, 0), mode="wrap")
        return noise / noise.std()

    def sample_logits(self, num_samples: int) -> Array:
        noise = self._sample_normal(np.random.default_rng(0), num_samples, len(self.means))
        return (self.scale * noise + self.means).astype("float32")

    def compute_probabilities(self, logits: Array) -> Array:
        return special.expit(logits) if self.task == "multilabel" else special.softmax(logits, -1)

    def sample_labels(self, logits: Array, num_draws: int = 1) -> Iterator[Array]:
        """Yield labels for which `logits` are calibrated, correlated by a Gaussian copula."""
        generator, is_multilabel = np.random.default_rng(1), self.task == "multilabel"
        probabilities = self.compute_probabilities(logits)
        cumulative = probabilities.cumsum(axis=-1)[..., :-1]
        for _ in range(num_draws):
            noise = self._sample_normal(
                generator, len(logits), len(self.means) if is_multilabel else 1
            )
            shared = generator.standard_normal((len(logits), *[1] * (noise.ndim - 1)))
            uniform = special.ndtr(
                (1 - self.correlation) ** 0.5 * noise + self.correlation**0.5 * shared
            )
            yield (
                (uniform < probabilities).astype(int)
                if is_multilabel
                else (cumulative < uniform).sum(-1)
            )

    def compute_rejection_rate(
        self, num_samples: int, num_draws: int, factor: float = 1, bias: float = 0
    ) -> float:
        """Return the fraction of "miscalibrated" verdicts over draws of the labels.

        The logits are multiplied by `factor`, and `bias` is added for every second class. With
        groups, only the first group's logits change.
        """
        logits = self.sample_logits(num_samples)
        changed, groups = factor * logits + bias * (np.arange(len(self.means)) % 2), None
        if self.num_groups:
            groups = np.arange(num_samples) % self.num_groups
            changed[groups > 0] = logits[groups > 0]
        predictions = self.compute_probabilities(changed)
        verdicts = [
            ka.audit(predictions, labels, groups=groups, task=self.task).models["model"]["verdict"]
            for labels in self.sample_labels(logits, num_draws)
        ]
        return verdicts.count("miscalibrated") / num_draws


_RARE_LABELS, _MASK_CLASSES = tuple(np.linspace(-1, -6, 28)), (2, 0, -1, -3, -6)
SIMULATIONS = {
    "2 classes": Simulation(1.5, (0, 0)),
    "2 classes, one at 2.5%": Simulation(1.5, (0, -5.4)),
    "10 classes": Simulation(3, (0,) * 10),
    "10 classes, some rare": Simulation(4, tuple(range(0, -10, -1))),
    "1,000 classes": Simulation(5, (0,) * 1000),
    "2 classes in 8 groups": Simulation(1.5, (0, 0), num_groups=8),
    "28 correlated labels": Simulation(2, _RARE_LABELS, "multilabel", correlation=0.5),
    "Masks, errors in patches": Simulation(3, _MASK_CLASSES, "segmentation", sizes=(25, 200)),
    "Masks, errors by image": Simulation(3, _MASK_CLASSES, "segmentation", 0, 0.9, (25, 200)),
}


def audit_rare_class(table: Path) -> ka.Report:
    """Audit a model that was trained with balanced class weights, before and after `calibrate`."""
    rows: Array = np.random.default_rng(0).permutation(np.loadtxt(table, delimiter=",", skiprows=1))
    splits = np.split(rows.astype("float32"), [len(rows) // 2, 3 * len(rows) // 4])
    (x, y), validation, test = ((split[:, :-1], split[:, -1]) for split in splits)
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit(x, y, 256, 20, verbose=0, class_weight={k: 0.5 / np.mean(y == k) for k in (0, 1)})
    models = {"before": model, "after": ka.calibrate(model, *validation, verbose=0)}
    return ka.audit(models, *test, ["negative", "positive"], attack=False, verbose=0)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--table", type=Path, help="a CSV of numbers whose last column is 0 or 1")
    parser.add_argument("--picture", type=Path, default=Path("audit.png"))
    arguments = parser.parse_args()
    if arguments.table:
        print(report := audit_rare_class(arguments.table))
        figure = Figure(figsize=(9.6, 4), layout="constrained")
        for ax, (name, model) in zip(figure.subplots(1, 2), report.models.items(), strict=True):
            title = f"{name.capitalize()} ka.calibrate: {model['verdict']}"
            ka.plots.class_curve(report, ax, name).set_title(title)
        figure.savefig(arguments.picture, dpi=90)
        return
    # A rate near 5% needs more draws than one near 100%.
    num_power_draws = max(1, arguments.draws // 4)
    conditions: list[dict[str, Any]] = [
        {"num_draws": arguments.draws},
        {"num_draws": num_power_draws, "factor": 1.5},
        {"num_draws": num_power_draws, "bias": 1},
    ]
    rows = [
        [name, size, *(f"{simulation.compute_rejection_rate(size, **c):.1%}" for c in conditions)]
        for name, simulation in SIMULATIONS.items()
        for size in simulation.sizes
    ]
    common.print_table(["Task", "Samples", "Calibrated", "Logits x 1.5", "Bias of 1"], rows)


if __name__ == "__main__":
    main()
