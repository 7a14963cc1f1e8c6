"""Simulated logits with a known true distribution, and scores against it."""

import numpy as np
from helpers import to_numpy
from scipy import special

import keras_aradals as ka


def sample_logits(sample_count, num_classes, biases=0.0, seed=0, scale=3.0):
    """Return true logits, and labels that are drawn from them."""
    random = np.random.default_rng(seed)
    logits = (scale * random.normal(size=(sample_count, num_classes)) + biases).astype("float32")
    return logits, sample_labels(logits, random)


def sample_labels(logits, random):
    return (logits + random.gumbel(size=logits.shape)).argmax(axis=-1)


def predict_calibrated(logits, labels, new_logits, method="auto", from_logits=True, **options):
    model = ka.calibrate(logits, labels, method=method, from_logits=from_logits, **options)
    return to_numpy(model(np.float32(new_logits))).astype(float)


def compute_divergence(true_logits, probabilities):
    """Return the mean KL divergence, which is the excess NLL without the labels' noise."""
    truth = special.softmax(true_logits.astype(float), axis=-1)
    return special.rel_entr(truth, np.maximum(probabilities, 1e-30)).sum(axis=-1).mean()


def compute_nll(probabilities, labels):
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15)).mean()


def compute_brier_score(probabilities, labels):
    return np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(axis=1).mean()
