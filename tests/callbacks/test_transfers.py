import keras
import pytest
from helpers import BACKEND

import keras_aradals as ka
from benchmarks import transfers

pytestmark = pytest.mark.core
STEP_COUNT = 4


def test_record_reads_tensor_read_is_counted():
    tensor = keras.ops.zeros((2, 3))
    with transfers.record_reads() as sizes:
        keras.ops.convert_to_numpy(tensor)
        float(tensor[0, 0])
    assert sizes == [24, 4]


@pytest.mark.parametrize("steps_per_execution", [1] if BACKEND == "torch" else [1, 2])
def test_callback_epoch_without_ranking_adds_no_read_to_steps(steps_per_execution):
    plain = transfers.count_reads([], STEP_COUNT, steps_per_execution)
    smoothed = transfers.count_reads([ka.ARAdaLS(3)], STEP_COUNT, steps_per_execution)
    assert smoothed.step_reads <= plain.step_reads
    # An image has 3,072 bytes, and its training and validation records have about 100.
    sample_count = STEP_COUNT * transfers.BATCH_SIZE
    assert 50 < (smoothed.epoch_bytes - plain.epoch_bytes) / sample_count < 200
