"""Numerical optimization and root finding."""

import functools
from collections.abc import Callable
from typing import Any

import threadpoolctl
from scipy import optimize

from keras_aradals.utils.types import Array

_get_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def minimize_loss(
    compute_loss: Callable[[Array], tuple[float, Array]],
    start: Array,
    bounds: Any = None,
    **options: float,
) -> Array:
    """Run L-BFGS-B with SciPy's `options`. `compute_loss` returns the loss and its gradient."""
    # NumPy and SciPy each ship a BLAS. Their idle threads spin, which slows alternating calls.
    with _get_thread_pools().limit(limits=1, user_api="blas"):
        settings = {"method": "L-BFGS-B", "jac": True, "bounds": bounds, "options": options}
        return optimize.minimize(compute_loss, start, **settings).x


def match_confidence(
    compute_confidence: Callable[[float], float], target: float, bounds: tuple[float, float]
) -> float:
    """Return the log temperature within `bounds` at which the mean confidence equals `target`.

    `compute_confidence` maps a log temperature to a mean confidence, and must not increase. If
    `target` is out of its range, the result is the nearer bound.
    """
    low, high = bounds
    if compute_confidence(low) <= target:
        return low
    if compute_confidence(high) >= target:
        return high
    return float(optimize.brentq(lambda x: compute_confidence(x) - target, low, high, xtol=1e-4))
