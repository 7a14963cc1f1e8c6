"""The hash that ties a threshold, prediction sets or a monitor to the model it was fitted on."""

import keras
import xxhash

from keras_aradals.keras_internals.layers import list_layers


def compute_fingerprint(model: keras.Model) -> str:
    """Hash the weights, and the arrays of each layer's `get_fitted_values()` if it has that.

    Saving, loading and a change of backend keep the result. Files store it, so it must not change.
    """
    arrays = [keras.ops.convert_to_numpy(weight) for weight in model.weights]
    for layer in list_layers(model):
        if hasattr(layer, "get_fitted_values"):
            arrays += layer.get_fitted_values()
    digests = sorted(xxhash.xxh3_64_digest(array.tobytes()) for array in arrays)
    return xxhash.xxh3_64_hexdigest(b"".join(digests))
