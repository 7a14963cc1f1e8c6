"""The requests that TensorFlow Serving runs while it loads a model."""

from pathlib import Path

import tensorflow as tf

from keras_aradals.serving.smoke_test import Requests


def write_warmup_requests(requests: Requests, path: Path) -> None:
    """Write a TFRecord file of `tensorflow.serving.PredictionLog` messages.

    They are encoded here because the package that defines them pins a TensorFlow version.
    """
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in requests.items():
            # PredictRequest.model_spec (1), with ModelSpec.signature_name (3).
            request = _encode_field(1, _encode_field(3, signature.encode()))
            for name, values in inputs.items():
                tensor = tf.make_tensor_proto(values).SerializeToString()
                # An entry of the map PredictRequest.inputs (2), with a key (1) and a value (2).
                entry = _encode_field(1, name.encode()) + _encode_field(2, tensor)
                request += _encode_field(2, entry)
            # PredictionLog.predict_log (6), with PredictLog.request (1).
            writer.write(_encode_field(6, _encode_field(1, request)))


def _encode_field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited protocol buffer field whose `number` is below 16."""
    header, length = bytearray([number << 3 | 2]), len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
