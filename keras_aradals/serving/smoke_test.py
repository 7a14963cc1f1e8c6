"""Running a SavedModel before it is published."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow as tf

from keras_aradals.utils.types import Array

# For each signature's name, its inputs by name.
type Requests = dict[str, dict[str, Array]]


def run_requests(directory: Path, requests: Requests) -> dict[str, dict[str, Array]]:
    """Load the SavedModel on the CPU, and return each signature's response to its request."""
    # A new thread is outside any `strategy.scope()`, in which the loaded model would not run.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_run_requests, directory, requests).result()


def _run_requests(directory: Path, requests: Requests) -> dict[str, dict[str, Array]]:
    try:
        with tf.device("CPU"):
            loaded, responses = tf.saved_model.load(str(directory)), {}
            for name, request in requests.items():
                tensors = {key: tf.constant(values) for key, values in request.items()}
                response = loaded.signatures[name](**tensors)
                responses[name] = {key: tensor.numpy() for key, tensor in response.items()}
            return responses
    except tf.errors.OpError as error:
        raise ValueError(
            "The exported model must run on a CPU without XLA, as it will on the server. Replace "
            f"the layer that this error names. Received: {error.message.strip()[-500:]}"
        ) from error
