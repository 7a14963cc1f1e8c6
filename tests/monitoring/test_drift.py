"""The drift tests and the accuracy estimate, on synthetic statistics."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from keras_aradals.monitoring.accuracy import estimate_accuracy
from keras_aradals.monitoring.drift import compute_p_values
from keras_aradals.monitoring.statistics import SampleStatistics, SampleSummary, sample_positions
from keras_aradals.tasks.multiclass import MulticlassTask
from keras_aradals.tasks.segmentation import SegmentationTask

pytestmark = pytest.mark.once


def make_statistics(random, samples, classes=3, shift=0.0, used_classes=None, spatial=False):
    confidence = random.uniform(0.6, 1, samples)
    # Counts have ties, and a dead layer has nothing else.
    columns = random.normal(shift, 1, (samples, 3)), random.poisson(1, samples), np.zeros(samples)
    predicted = random.integers(0, used_classes or classes, samples)
    fractions = np.float32(predicted[:, None] == np.arange(classes))
    if spatial:
        fractions = random.dirichlet(np.full(classes, 0.2), samples)
    task = (SegmentationTask if spatial else MulticlassTask)(classes)
    summary = SampleSummary(confidence, confidence, fractions)
    return SampleStatistics.from_summary(task, summary, np.column_stack(columns))


def compute_p_value(reference, new):
    return min(compute_p_values(reference, new).values())


def create_profile(statistics):
    metadata = SimpleNamespace(has_input_temperature=False)
    return SimpleNamespace(task=MulticlassTask(2), statistics=statistics, metadata=metadata)


@pytest.mark.parametrize(
    ("sizes", "classes", "spatial"),
    [((50, 2000), 2, False), ((500, 20), 1000, False), ((100, 40), 5, True)],
)
def test_p_values_without_drift_hold_their_level(sizes, classes, spatial):
    random = np.random.default_rng(0)
    p_values = np.array(
        [
            compute_p_value(*(make_statistics(random, n, classes, spatial=spatial) for n in sizes))
            for _ in range(100)
        ]
    )
    assert np.mean(p_values <= 0.05) <= 0.05 and np.mean(p_values <= 0.3) <= 0.3


def test_class_mix_p_value_equals_fishers_test():
    random = np.random.default_rng(0)
    reference = make_statistics(random, 100, 2)._replace(class_counts=np.array([98, 2]))
    new = make_statistics(random, 50, 2)._replace(class_counts=np.array([40, 10]))
    expected = stats.fisher_exact([[10, 40], [2, 98]], alternative="greater").pvalue
    # Two classes in two directions share a fifth of the significance level.
    assert compute_p_values(reference, new)["class mix"] == pytest.approx(20 * expected)


def test_p_values_detect_small_shift_and_outliers_but_not_rounding():
    random = np.random.default_rng(0)
    reference, new = make_statistics(random, 1000), make_statistics(random, 300)
    assert compute_p_value(reference, new._replace(distances=new.distances + 1e-4)) > 0.05
    assert compute_p_value(reference, make_statistics(random, 300, shift=-0.4)) < 0.01
    new.distances[:20, 0] += 5
    assert compute_p_value(reference, new) < 0.01


def test_estimate_accuracy_many_classes_falls_only_if_predictions_concentrate():
    random = np.random.default_rng(0)
    profile = create_profile(make_statistics(random, 1500, 1000))
    spread = make_statistics(random, 300, 1000, shift=0.7)
    assert estimate_accuracy(profile, spread) == pytest.approx(0.8, abs=0.1)
    assert estimate_accuracy(profile, make_statistics(random, 300, 1000, 1.5, used_classes=5)) < 0.1


def test_estimate_accuracy_label_shift_on_small_reference_is_unchanged():
    random = np.random.default_rng(0)
    for _ in range(20):
        profile = create_profile(make_statistics(random, 150, 10))
        new = make_statistics(random, 600, 10, used_classes=1)
        assert estimate_accuracy(profile, new) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("shape", [(512, 512), (3, 1024), (7,), (1, 1)])
def test_sample_positions_is_uniform_on_each_axis(shape):
    coordinates = np.stack(np.indices(shape), axis=-1)[None]
    means = sample_positions(coordinates)[0].mean(axis=0)
    np.testing.assert_allclose((means + 0.5) / shape, 0.5, atol=0.03)
