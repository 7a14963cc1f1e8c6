import numpy as np
import pytest
from helpers import to_numpy
from hypothesis import given
from hypothesis import strategies as st

from keras_aradals.ood.distances import GaussianReference, MahalanobisDistances, OODFeatures


def sample_correlated_features(count, seed):
    mixing = np.random.default_rng(99).normal(size=(40, 40))
    return (np.random.default_rng(seed).normal(size=(count, 2, 40)) @ mixing).astype("float32")


def sample_class_features(count, num_classes, seed, separation=4.0):
    means = separation * np.random.default_rng(99).normal(size=(num_classes, 2, 40))
    labels, noise = np.arange(count) % num_classes, np.random.default_rng(seed).normal
    return (means[labels] + noise(size=(count, 2, 40))).astype("float32"), labels


@pytest.mark.once
def test_distances_correlated_features_match_mahalanobis():
    features, new = sample_correlated_features(5000, 0), sample_correlated_features(200, 1)
    precision = np.linalg.inv(np.corrcoef(features[:, 0].T) + 0.1 * np.eye(40))
    scores = (new[:, 0] - features[:, 0].mean(axis=0)) / features[:, 0].std(axis=0)
    expected = np.log(np.einsum("ni,ij,nj->n", scores, precision, scores))
    distances = GaussianReference.from_features(features).compute_distances(new)
    assert np.corrcoef(expected, distances[:, 0])[0, 1] > 0.999


@pytest.mark.once
@given(st.integers(0, 1000), st.floats(-3, 3))
def test_distances_any_scale_are_standardized(seed, exponent):
    features, new = (sample_correlated_features(300, seed + i) * 10**exponent for i in (0, 1))
    features[0] = 1e9
    reference = GaussianReference.from_features(features)
    assert abs(reference.compute_distances(new).mean()) < 0.4
    assert reference.compute_distances(2 * new).mean() > 3


def test_distance_layer_matches_numpy():
    reference = GaussianReference.from_features(sample_correlated_features(100, 0))
    layer, new = MahalanobisDistances.from_arrays(reference), sample_correlated_features(7, 1)
    np.testing.assert_allclose(to_numpy(layer(new)), reference.compute_distances(new), atol=1e-3)


@pytest.mark.once
@pytest.mark.parametrize("count", [50, 1000])
def test_reference_category_of_one_row_stores_no_covariance(count):
    features = sample_correlated_features(count, 0)
    features[..., 0] = (np.arange(count) == 7)[:, None]
    whitening = GaussianReference.from_features(features).whitening[0]
    covariance = np.linalg.inv(whitening @ whitening.T)
    assert np.abs(covariance[0, 1:]).max() < 1e-6 < 0.1 < np.abs(covariance[1, 2:]).max()


@pytest.mark.once
def test_ood_features_class_of_one_row_store_no_mean_of_it():
    features, labels = sample_class_features(301, 3, 0)
    labels[300] = 3
    layer, _ = OODFeatures.from_features(np.stack([features, -features]), np.stack([labels] * 2), 4)
    class_means = layer.get_weights()[5]
    assert not class_means[3].any()
    # The other three classes have equal counts, so their sum would be minus the row's deviation.
    np.testing.assert_allclose(class_means.sum(axis=0), 0, atol=1e-4)


def test_ood_features_shifted_rows_show_direction_and_class_mismatch():
    (features, y), (new, new_y) = sample_class_features(900, 3, 0), sample_class_features(90, 3, 1)
    shifted = features + np.random.default_rng(2).normal(size=(900, 1, 1))
    layer, _ = OODFeatures.from_features(np.stack([features, shifted]), np.stack([y, y]), 3)
    logits = np.eye(3, dtype="float32")[new_y]
    clean, raised, lowered = (to_numpy(layer(new + s, logits)).mean(axis=0) for s in (0, 1, -1))
    assert np.abs(clean).max() < 0.4
    assert (raised[:, -1] * lowered[:, -1] < -4).all()
    assert to_numpy(layer(new, np.roll(logits, 1, axis=1)))[..., 0].min() > 5


@pytest.mark.once
@pytest.mark.parametrize("num_classes", [2, 30, 100])
def test_ood_features_out_of_fold_match_new_rows(num_classes):
    (features, y), (new, new_y) = (sample_class_features(400, num_classes, i, 0.3) for i in (0, 1))
    feature_sets = np.stack([features, 2 * features])
    layer, out_of_fold = OODFeatures.from_features(feature_sets, np.stack([y, y]), num_classes)
    result = to_numpy(layer(new, np.eye(num_classes, dtype="float32")[new_y]))
    assert abs(result[..., 0].mean() - out_of_fold[0, ..., 0].mean()) < 0.5
