import keras
import numpy as np
import pytest
from helpers import build_mlp, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import fft, ndimage, stats

import keras_aradals as ka
from keras_aradals.augmentation import images
from keras_aradals.augmentation.augmenter import AUGMENTATION_TYPES, Augmenter
from keras_aradals.augmentation.randomness import RowRandom, sample_low_discrepancy
from keras_aradals.data.batches import to_tensors

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(20, 230, (64, 9, 12, 2)).astype("uint8")
KEYS = RANDOM.integers(-(2**31), 2**31, 64, np.int32)


def find_changed_rows(x, augmented):
    return (x != augmented).reshape(len(x), -1).any(axis=1)


@pytest.mark.core
def test_row_random_is_normal_and_independent():
    random = RowRandom(keras.ops.arange(100, dtype="int32"))
    first, second = (to_numpy(random.normal(400)) for _ in range(2))
    assert stats.kstest(first.ravel(), "norm").pvalue > 0.01
    for left, right in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(left.ravel(), right.ravel())[0, 1]) < 0.02


@pytest.mark.core
def test_augmenter_is_invariant_to_pixel_range():
    x = PIXELS.astype("float32")
    augmenter = Augmenter(build_mlp(), x)
    expected = augmenter(x, seed=1)
    assert (
        find_changed_rows(x, expected).mean() > 0.9
        and expected.min() >= 20
        and expected.max() < 230
    )
    np.testing.assert_allclose(augmenter(x / 64 - 2, seed=1) * 64 + 128, expected, atol=0.01)
    np.testing.assert_allclose(augmenter(PIXELS, seed=1), expected, atol=0.51)
    assert find_changed_rows(expected, augmenter(x, seed=2)).mean() > 0.9


@pytest.mark.once
@pytest.mark.parametrize("x", [PIXELS[..., 0] / 255, RANDOM.normal(size=(64, 5))])
def test_augmenter_on_replicas_matches_whole_batch(x):
    augmenter, x = Augmenter(build_mlp(), x, every=2), x.astype("float32")

    def augment_rows(start, stop):
        batch, keys = to_tensors((x[start:stop], KEYS[start:stop]))
        return to_numpy(augmenter.augment_inputs(batch, keys, 3, 5 + start))

    whole = augment_rows(0, 64)
    np.testing.assert_allclose(np.r_[augment_rows(0, 32), augment_rows(32, 64)], whole, 1e-5)
    is_clean = (5 + np.arange(64)) % (2 * len(augmenter.types)) >= len(augmenter.types)
    is_changed = find_changed_rows(x, whole)
    assert not is_changed[is_clean].any() and is_changed.mean() > 0.35


@pytest.mark.core
def test_low_discrepancy_numbers_cover_each_quarter_in_five_epochs():
    values = np.array([to_numpy(sample_low_discrepancy(to_tensors(KEYS), e)) for e in range(5)])
    assert all(len(set(row)) == 4 for row in (values.T * 4).astype(int).tolist())
    assert stats.kstest(values[0], "uniform").pvalue > 0.01


@pytest.mark.core
def test_table_columns_stay_within_their_values():
    random = np.random.default_rng(1)
    codes, positive = random.choice([3, 7, 20], 70), random.lognormal(size=70)
    with_missing = np.where(np.arange(70) % 5, random.random(70), np.nan)
    x = np.stack([codes, positive, with_missing], axis=1).astype("float32")
    result = Augmenter(build_mlp(), x, strength=2)(x, seed=0)
    assert set(result[:, 0]) == {3, 7, 20} and (result[:, 0] != codes).any()
    assert x[:, 1].min() <= result[:, 1].min() and result[:, 1].max() <= x[:, 1].max()
    assert (result[:, 1] != x[:, 1]).mean() > 0.5
    assert np.isfinite(result[np.isfinite(x)]).all()


def test_masks_move_with_their_images():
    blocks = np.random.default_rng(1).integers(0, 2, (16, 3, 3, 1))
    blocks[:, 0, :2, 0] = 0, 1
    x = blocks.repeat(8, axis=1).repeat(8, axis=2).astype("float32")
    others = set(AUGMENTATION_TYPES) - {"warp", "patches", "blend"}
    augmenter, keys = Augmenter(build_mlp(), x, others), to_tensors(KEYS[:16])
    augmented = to_numpy(augmenter.augment_inputs(to_tensors(x), keys, 1, 2))
    masks = to_numpy(augmenter.move_masks(to_tensors(255 * x), keys, 1, 2))
    assert set(np.unique(masks)) == {0, 255} and np.mean(masks != 255 * x) > 0.05
    assert np.mean(masks == 255 * augmented.round()) > 0.995


@pytest.mark.once
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4))
def test_augmenter_at_strength_zero_changes_no_image(height, width, channels):
    x = np.random.default_rng(height).random((8, height, width, channels), np.float32)
    model = keras.Sequential([keras.layers.Conv2D(1, 1)])
    result = Augmenter(model, x, strength=0).augment_inputs(*to_tensors((x, KEYS[:8])), 0, 0)
    np.testing.assert_allclose(to_numpy(result), x, atol=1e-5)


class ConstantRandom:
    """A `RowRandom` that returns the given values in order."""

    def __init__(self, values):
        self.values = iter(values)

    def normal(self, *_):
        return float(next(self.values))

    uniform = normal


@pytest.mark.once
def test_warp_blur_and_stripes_match_their_formulas():
    x = RANDOM.random((1, 9, 12, 1), np.float32)
    terms, centre = RANDOM.normal(size=(2, 3)), np.array([4, 5.5])
    strength = keras.ops.ones((1, 1, 1, 1))
    matrix = np.eye(2) + 0.2 * terms[:, :2]
    offset = centre - matrix @ centre + 0.2 * terms[:, 2] * centre
    warped = ndimage.affine_transform(x[0, ..., 0], matrix, offset, order=1, mode="nearest")
    result = images.warp_affine(to_tensors(x), None, strength, ConstantRandom(terms.ravel()))
    np.testing.assert_allclose(to_numpy(result)[0, ..., 0], warped, atol=1e-5)

    gain = np.exp(0.6 - 8 * np.hypot(np.arange(9)[:, None] / 9, np.arange(12) / 12))
    blurred = x.mean() + fft.idctn(fft.dctn(x[0, ..., 0] - x.mean()) * gain)
    result = images.scale_spectrum(to_tensors(x), None, strength, ConstantRandom([1, 1]))
    np.testing.assert_allclose(to_numpy(result)[0, ..., 0], blurred, atol=1e-5)

    result = images.add_stripes(to_tensors(x), None, strength, ConstantRandom([0.5, 0.5, 0.25]))
    waves = np.tile([0.2, 0, -0.2, 0], (9, 3))
    np.testing.assert_allclose(to_numpy(result - x)[0, ..., 0], waves, atol=1e-5)


@pytest.mark.once
def test_distortions_plot_has_one_column_per_type():
    x = RANDOM.integers(0, 256, (3, 8, 10, 3))
    ax = ka.plots.distortions(
        x, Figure().subplots(), leave_out=["warp", "filter", "blur", "tone", "stripes"]
    )
    assert [label.get_text() for label in ax.get_xticklabels()] == [
        "original",
        "noise",
        "blend",
        "patches",
    ]
    original, *_, patched = np.split(ax.images[0].get_array() * np.ptp(x) + x.min(), 4, axis=1)
    np.testing.assert_allclose(original, np.concatenate(x), atol=1e-3)
    is_original, is_next = (
        np.isclose(patched, np.roll(original, shift, 0), atol=1e-2) for shift in (0, -8)
    )
    assert (is_original | is_next).mean() > 0.98 and not is_original.all()


def test_augmenter_drops_tokens_with_their_mask_and_keeps_text():
    tokens = RANDOM.integers(1, 9, (2048, 10))
    x = {"ids": tokens, "mask": tokens > 0, "text": np.array(["a"] * 2048)}
    augmenter = Augmenter(keras.Sequential([keras.layers.Embedding(9, 2, mask_zero=True)]), x)
    result = augmenter(x, seed=0)
    np.testing.assert_array_equal(result["ids"], tokens * result["mask"])
    assert augmenter.types == ("drop",) and result["text"] is x["text"]
    assert result["mask"][:, 0].all() and result["mask"][:, 1:].mean() == pytest.approx(
        0.75, abs=0.015
    )


@pytest.mark.once
def test_augmenter_omits_left_out_types():
    x = RANDOM.normal(size=(64, 30)).astype("float32")
    swapped = Augmenter(build_mlp(), x, leave_out=["noise", "gain", "blur"])(x, seed=0)
    assert all(np.isin(swapped[:, column], x[:, column]).all() for column in range(30))
    assert (swapped != x).mean() == pytest.approx(1 / 6, abs=0.04)
    np.testing.assert_array_equal(Augmenter(build_mlp(), x, AUGMENTATION_TYPES)(x, seed=0), x)
    with pytest.raises(ValueError, match="Did you mean blur"):
        Augmenter(build_mlp(), x, "blurr")
