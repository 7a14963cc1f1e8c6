"""After which epochs the samples are ranked."""

import math

import keras

# The fractions of a run that all rankings should take, and that one of a large model may take.
_BUDGET_FRACTION, _MAX_FRACTION = 0.04, 0.1
_SMALL_MODEL_WEIGHTS = 250_000


def estimate_ranking_cost(model: keras.Model) -> float:
    """Return the time of one input gradient for each sample, in epochs.

    A gradient is one forward and one backward pass. A training step is one forward pass, and two
    backward through the layers that it trains. A small model's step is mostly overhead, whatever
    it trains. A timing would make runs irreproducible.
    """
    weight_count = model.count_params()
    trained_count = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    fraction = trained_count / weight_count if weight_count > _SMALL_MODEL_WEIGHTS else 1
    return 2 / (1 + 2 * fraction)


def can_afford_attack(model: keras.Model, epochs: int) -> bool:
    """Return whether `model` is small, or one attack takes at most a tenth of `epochs`."""
    is_small = model.count_params() <= _SMALL_MODEL_WEIGHTS
    return is_small or estimate_ranking_cost(model) <= _MAX_FRACTION * epochs


def list_ranking_epochs(epochs: int, cost: float = 0.0) -> list[int]:
    """Return after how many epochs to rank: half of the run, a sixth, an eighteenth and so on.

    Ranks settle as training goes on, so the gaps grow. The early rankings also serve a run that
    stops long before `epochs`. If a ranking takes `cost` epochs, the earliest are left out until
    the rest take 4% of the run, or one remains.

    >>> list_ranking_epochs(30), list_ranking_epochs(300), list_ranking_epochs(14, cost=0.6)
    ([5, 15], [5, 16, 50, 150], [7])
    """
    schedule = [max(1, epochs // 2)]
    while schedule[0] // 3 >= 2 and (len(schedule) + 1) * cost <= _BUDGET_FRACTION * epochs:
        schedule.insert(0, schedule[0] // 3)
    return schedule
