"""Our attacks and the peers', on the same weights and inputs. It runs on any backend and device."""

import functools
import re
import time
from collections.abc import Callable

import keras
import numpy as np
from scipy import stats

import keras_aradals as ka
from benchmarks import common
from keras_aradals.attacks import CarliniWagnerL2, FastCarliniWagnerL2
from keras_aradals.attacks.base import Attack
from keras_aradals.utils.types import Array

BOUNDS = (0.0, 1.0)
DEFAULT_NAME = "FastCarliniWagnerL2"
ATTACKS = {
    DEFAULT_NAME: FastCarliniWagnerL2(BOUNDS),
    "Fast, steps=20, rivals=5": FastCarliniWagnerL2(BOUNDS, steps=20, rivals=5),
    "CarliniWagnerL2": CarliniWagnerL2(BOUNDS, search_steps=3, steps=500, initial_constant=1.0),
}
# `runner(is_warmup)` returns the adversarial inputs and the mean number of gradients.
type Runner = Callable[[bool], tuple[Array, float]]


def create_runners(model: keras.Model, x: Array) -> dict[str, Runner]:
    def run_attack(attack: Attack, is_warmup: bool) -> tuple[Array, float]:
        result = attack(model, x[:1] if is_warmup else x, verbose=0)
        return result.adversarial, float(result.gradients.mean())

    runners = {name: functools.partial(run_attack, attack) for name, attack in ATTACKS.items()}
    if keras.backend.backend() != "tensorflow":
        return runners
    from benchmarks import attack_peers

    compiled_model = attack_peers.CompiledModel(model, x)

    def run_peer(peer: attack_peers.Peer, is_warmup: bool) -> tuple[Array, float]:
        compiled_model.gradient_count.assign(0)
        return peer(x, is_warmup), int(compiled_model.gradient_count) / len(x)

    peers = attack_peers.create_installed_peers(compiled_model)
    return runners | {name: functools.partial(run_peer, peer) for name, peer in peers.items()}


def compute_distances(model: keras.Model, x: Array, adversarial: Array) -> Array:
    """Return each perturbation's L2 norm, or `inf` where a forward pass shows no flip."""
    before, after = (model.predict(v, verbose=0).argmax(axis=1) for v in (x, adversarial))
    norms = np.linalg.norm((adversarial - x).reshape(len(x), -1), axis=1)
    return np.where(before != after, norms, np.inf)


def main() -> None:
    parser = common.create_parser(__doc__, model=True)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--only", default="", help="a pattern for the other attacks to run")
    parser.add_argument("--repeats", type=int, default=1, help="the number of interleaved runs")
    arguments = parser.parse_args()
    model = keras.saving.load_model(arguments.model)
    x, _ = common.load_held_out(arguments.data, arguments.samples)
    runners = {
        name: runner
        for name, runner in create_runners(model, x).items()
        if name == DEFAULT_NAME or re.search(arguments.only, name)
    }
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    results = {}
    for is_warmup in [True] + [False] * arguments.repeats:
        for name, runner in runners.items():
            start = time.perf_counter()
            results[name] = runner(is_warmup)
            seconds[name].append(time.perf_counter() - start)

    distances = {name: compute_distances(model, x, result[0]) for name, result in results.items()}
    best, num_bins = np.min(list(distances.values()), axis=0), min(10, len(x))
    rows = []
    for name, values in distances.items():
        ratios = np.divide(seconds[name][1:], seconds[DEFAULT_NAME][1:])
        is_same_bin = ka.robustness_bins(values, num_bins) == ka.robustness_bins(best, num_bins)
        rows.append(
            {
                "Attack": name,
                "Seconds": float(np.median(seconds[name][1:])),
                "Warm-up seconds": seconds[name][0],
                "Time over fast": f"{np.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f})",
                "Gradients": results[name][1],
                "Success": np.isfinite(values).mean(),
                "Fast's distance over it": float(np.median(distances[DEFAULT_NAME] / values)),
                "Distance over best": float(np.median(values / best)),
                "Spearman": stats.spearmanr(values, best).statistic,
                "Same bin": is_same_bin.mean(),
            }
        )
    common.print_machine()
    common.print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    main()
