"""A model means what its `predict()` gives."""

import hub_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import build_mlp, create_logits_loss, make_noisy_data
from scipy import special

import keras_aradals as ka

every_task = pytest.mark.parametrize("task", hub_models.TASKS)


def build_task(task):
    build, data = hub_models.TASKS[task]
    return build(), *data()


def predict_probabilities(model, x):
    return special.softmax(model.predict(x, verbose=0), axis=1)


def compute_nll(probabilities, y):
    return -np.log(probabilities[range(len(y)), y]).mean()


@pytest.mark.hub
@every_task
def test_audit_and_calibrate_agree_with_predict(task, tmp_path):
    model, x, _ = build_task(task)
    logits = model.predict(x, verbose=0)
    y = (logits / 2 + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1)
    metrics = ka.audit(model, x, y).models["model"]
    assert metrics["nll"] == pytest.approx(
        compute_nll(special.softmax(logits, axis=1), y), rel=1e-3
    )
    assert metrics["attack_success"] > 0.9

    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(32)
    calibrated = ka.calibrate(model, batches, method="temperature")
    expected = special.softmax(logits / calibrated.get_layer("calibrator").temperature, axis=1)
    calibrated.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for result in (loaded.predict(x), loaded.predict_on_batch(x), calibrated.predict(batches)):
        np.testing.assert_allclose(result, expected, atol=1e-3)
    with pytest.raises(TypeError, match="takes arrays or a"):
        loaded.predict(iter([x]))
    loaded.compile(loss="sparse_categorical_crossentropy")
    assert loaded.evaluate(x, y) == pytest.approx(compute_nll(expected, y), rel=1e-3)


@pytest.mark.hub
def test_attack_hub_classifier_perturbs_raw_pixels():
    model, x, _ = build_task("images")
    result = ka.attacks.FastCarliniWagnerL2((0, 255))(model, x[:12])
    before, after = (model.predict(batch).argmax(axis=1) for batch in (x[:12], result.adversarial))
    assert result.adversarial.shape == x[:12].shape and (before != after).all()


@pytest.mark.hub
@every_task
def test_ensemble_runs_each_members_preprocessor(task):
    model, x, y = build_task(task)
    other = hub_models.build_image_classifier(side=8) if task == "images" else build_task(task)[0]
    ensemble = ka.Ensemble([model, other])
    ensemble.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    history = ensemble.fit(x, y, validation_split=0.5, callbacks=[ka.AdaLS(0)], epochs=2).history
    mean = (predict_probabilities(model, x) + predict_probabilities(other, x)) / 2
    np.testing.assert_allclose(ensemble.predict(x), mean, atol=1e-3)
    assert history["val_loss"][-1] == pytest.approx(compute_nll(mean[30:], y[30:]), rel=1e-3)
    assert ka.audit(ensemble, x, y).models["model"]["nll"] == pytest.approx(
        compute_nll(mean, y), rel=1e-3
    )


# The untrained model may predict these labels no better than chance.
@pytest.mark.filterwarnings("ignore:ARAdaLS smoothed no label")
@pytest.mark.hub
@every_task
def test_callback_measures_what_predict_gives(task):
    (model, x, _), callback = build_task(task), ka.ARAdaLS(3)
    y = model.predict(x).argmax(axis=1)
    model.compile(keras.optimizers.SGD(1e-4), create_logits_loss())
    # The final logit scaling changes the confidence, so it is recorded before `fit()` ends.
    expected = []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: expected.append(predict_probabilities(model, x).max(axis=1).mean())
    )
    model.fit(x, y, validation_data=(x, y), callbacks=[callback, recorder], epochs=3)
    assert callback.history["count"][-1].tolist() == [20, 20, 20]
    assert callback.history["confidence"][-1].mean() == pytest.approx(expected[-1], abs=1e-3)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
def test_segmenter_masks_are_resized_as_in_evaluate():
    random, model = np.random.default_rng(0), hub_models.build_segmenter(side=4)
    classes = random.integers(0, 3, (48, 2, 2)).repeat(3, axis=1).repeat(3, axis=2)
    x = np.uint8(random.integers(0, 130, (*classes.shape, 3)) + 120 * np.eye(3)[classes])
    masks = np.where(random.random(classes.shape) < 0.2, 0, classes)[..., None]
    metric = ka.metrics.NegativeLogLikelihood(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), create_logits_loss(), metrics=[metric])
    model.fit(x, masks, 16, validation_data=(x, masks), callbacks=[ka.ARAdaLS()], verbose=0)
    probabilities = special.softmax(model.predict(x, verbose=0), axis=-1)
    labels = masks[:, [0, 2, 3, 5]][:, :, [0, 2, 3, 5], 0]
    nll = compute_nll(probabilities.reshape(-1, 3), labels.ravel())
    assert model.evaluate(x, masks, verbose=0) == pytest.approx([nll, nll], rel=1e-3)
    assert ka.audit(model, x, masks[..., 0]).models["model"]["nll"] == pytest.approx(nll, rel=1e-3)
    monitor = ka.Monitor(model, np.tile(x, (3, 1, 1, 1)), np.tile(masks, (3, 1, 1, 1)), verbose=0)
    accuracy = np.mean(probabilities.argmax(axis=-1) == labels)
    assert monitor.profile.metadata.accuracy == pytest.approx(accuracy, abs=0.01)
    sets = ka.prediction_sets(model, x, masks).predict(x)
    assert np.mean(sets == ka.prediction_sets(probabilities, labels).predict(probabilities)) > 0.99

    calibrated = ka.calibrate(model, x, masks)
    calibrated.compile(loss="sparse_categorical_crossentropy")
    expected = ka.calibrate(probabilities, labels).predict_on_batch(probabilities).reshape(-1, 3)
    nll = compute_nll(expected, labels.ravel())
    assert calibrated.evaluate(x, masks, verbose=0) == pytest.approx(nll, rel=1e-2)


@pytest.mark.hub
def test_calibrate_takes_text_pairs():
    model, x, y = build_task("text")
    pairs = np.array([text[:4] for text in x]), np.array(x)
    result = ka.audit(model, pairs, y, attack=False).models["model"]["nll"]
    assert result == pytest.approx(compute_nll(predict_probabilities(model, pairs), y), rel=1e-3)


class ScalesInPredict(keras.Model):
    def predict(self, x, *args, **kwargs):
        return super().predict(x / 255, *args, **kwargs)


@pytest.mark.parametrize(
    "call",
    [
        ka.audit,
        ka.calibrate,
        lambda model, x, _: ka.adversarial_robustness(model, x),
        lambda model, x, y: ka.calibrate(ka.Ensemble([build_mlp(), model]), x, y),
    ],
)
def test_overridden_predict_is_refused(call):
    inputs = keras.Input((6,))
    with pytest.raises(ValueError, match="into the model's `call`"):
        call(ScalesInPredict(inputs, build_mlp()(inputs)), *make_noisy_data())
