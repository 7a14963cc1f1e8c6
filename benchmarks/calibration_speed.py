"""The time and memory of `calibrate` on arrays, against probmetrics and scikit-learn.

With --data, the .npz file of `calibration_suite`, it fits 5,000 real outputs of each model that
has so many. Without it, it fits simulated logits of shape (--samples, 1,000).
"""

import statistics
import tracemalloc
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special

from benchmarks import common
from benchmarks.calibration_suite import iterate_cases, list_fitters

_SAMPLE_COUNT = 5000


def print_small_fits(path: Path) -> None:
    fitters = {k: v for k, v in list_fitters().items() if k in ("`calibrate`", "probmetrics")}
    seconds = defaultdict(list)
    for case in iterate_cases(path, (_SAMPLE_COUNT,)):
        if len(case.labels) == _SAMPLE_COUNT:
            fits = {k: partial(fit, case.probabilities, case.labels) for k, fit in fitters.items()}
            seconds[case.probabilities.shape[1]].append(
                common.measure_median_seconds(fits, repeats=3)
            )
    rows = [
        [num_classes, len(runs), *(statistics.median(run[k] for run in runs) for k in fitters)]
        for num_classes, runs in sorted(seconds.items())
    ]
    common.print_table(["Classes", "Models", *(f"{name}, seconds" for name in fitters)], rows)


def print_large_fits(sample_count: int) -> None:
    random = np.random.default_rng(0)
    logits = 4 * random.standard_normal((sample_count, 1000), np.float32)
    labels = np.array([np.argmax(row / 1.5 + random.gumbel(size=1000)) for row in logits])
    probabilities, rows = special.softmax(logits, axis=1), []
    for name, fit in list_fitters().items():
        if name.startswith("`calibrate") or name.endswith(", temperature"):
            # A small fit first keeps the imports out of the time.
            fit(probabilities[:200], labels[:200])
            tracemalloc.start()
            seconds, _ = common.time_call(partial(fit, probabilities, labels))
            rows.append([name, seconds, round(tracemalloc.get_traced_memory()[1] / 2**20)])
            tracemalloc.stop()
    common.print_table(["Calibrator", "Seconds", "Peak MB beyond the data"], rows)


def main() -> None:
    parser = common.create_parser(__doc__, data=False)
    parser.add_argument("--data", type=Path, help="the .npz file of outputs")
    parser.add_argument("--samples", type=int, default=50_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    common.print_machine()
    if options.data:
        print_small_fits(options.data)
    else:
        print_large_fits(options.samples)


if __name__ == "__main__":
    main()
