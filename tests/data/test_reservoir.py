import numpy as np
import pytest

from keras_aradals.data.batches import Batch
from keras_aradals.data.reservoir import ReservoirSampler

pytestmark = pytest.mark.once


def test_reservoir_long_stream_samples_weighted_rows_uniformly():
    sampler = ReservoirSampler()
    for rows in np.arange(50_000).reshape(100, -1):
        sampler.add(Batch({"row": rows[:, None]}, weights=rows % 2))
    indices, x = sampler.get_sample()
    assert len(set(indices)) == 3000 and (x["row"][:, 0] == indices).all() and (indices % 2).all()
    assert np.bincount(indices // 10_000).min() > 520


def test_reservoir_mixed_shapes_gives_no_inputs():
    sampler = ReservoirSampler()
    list(sampler.sample_batches(Batch(np.zeros((2, width))) for width in (3, 4, 3)))
    assert sampler.get_sample()[1] is None
