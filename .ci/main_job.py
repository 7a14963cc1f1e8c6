"""Trains, calibrates, audits and exports a model with the installed package and no extras."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_aradals as ka
from keras_aradals import datasets

assert Path(ka.__file__).is_relative_to(sys.prefix), f"Imported the checkout: {ka.__file__}"

data = datasets.load(datasets.DEMO)
(x, y), (x_test, y_test) = data.train.sample(1500).arrays(), data.test.sample(500).arrays()
x_val, y_val = x[1000:], y[1000:]
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((28, 28)),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
callbacks = [ka.ARAdaLS()]
model.fit(x[:1000], y[:1000], 32, 8, 0, callbacks, validation_data=(x_val, y_val))
calibrated = ka.calibrate(model, x_val, y_val)
ka.audit(calibrated, x_test, y_test).to_html("report.html")
directory = ka.export(calibrated, "serving/classifier", warmup=x_test[:2])

saved_model = tf.saved_model.load(str(directory))
response = saved_model.signatures["serving_default"](tf.constant(x_test, tf.float32))
accuracy = np.mean(response["class_id"].numpy() == y_test)
assert accuracy > 0.6, f"The exported model's accuracy is {accuracy:.1%}."
print(f"The wheel ran the main job on NumPy {np.__version__}, with an accuracy of {accuracy:.1%}.")
