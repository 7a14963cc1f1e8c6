"""Trains one model in a given way: distributed_run.py OUTPUT MODE [WORKER PORT PORT]."""

import json
import os
import sys


def create_scope(mode, worker=0, *ports):
    addresses = [f"localhost:{port}" for port in ports]
    if os.environ.get("KERAS_BACKEND") == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 1 if mode == "workers" else 4)
        if mode == "workers":
            jax.distributed.initialize(addresses[0], 2, int(worker))
        import keras

        return keras.distribution.DataParallel().scope()
    import tensorflow as tf

    if mode == "workers":
        task = {"type": "worker", "index": int(worker)}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        from keras_aradals.distribute import MultiWorkerMirroredStrategy

        return MultiWorkerMirroredStrategy().scope()
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(4)]).scope()


def train_model(output):
    import keras
    import numpy as np
    import tensorflow as tf
    from helpers import build_cnn, make_noisy_images

    import keras_aradals as ka

    # Rows are paired within blocks of 32 rows, so each replica gets a whole number of those.
    train = tf.data.Dataset.from_tensor_slices(make_noisy_images(256)).batch(128)
    # Keras on JAX does not shard a short last batch as one process would see it.
    size = 40 if keras.backend.backend() == "jax" else 32
    validation = tf.data.Dataset.from_tensor_slices(make_noisy_images(120, seed=1)).batch(size)
    model, metric = build_cnn(3, "softmax"), ka.metrics.ExpectedCalibrationError()
    # JAX seeds its initialisers differently from TensorFlow.
    model.set_weights(
        [np.random.default_rng(0).normal(size=weight.shape) / 4 for weight in model.weights]
    )
    # Keras itself fails with `steps_per_execution` under a TensorFlow strategy.
    steps = 2 if keras.backend.backend() == "jax" else 1
    model.compile(
        keras.optimizers.SGD(0.3),
        "sparse_categorical_crossentropy",
        metrics=[metric],
        steps_per_execution=steps,
    )
    leave_out = ["tone", "warp", "filter", "blur", "stripes"]
    callback = ka.ARAdaLS(3, distort=True, leave_out=leave_out)
    callback.soft_labels.assign([0.8, 0.85, 0.9])
    history = model.fit(
        train, validation_data=validation, epochs=4, callbacks=[callback], verbose=0, shuffle=False
    )
    callback.save_state(output)
    state = dict(np.load(output))
    np.savez(
        output,
        table=callback.history["soft_labels"],
        count=callback.history["count"],
        ece=history.history["val_ece"],
        **{name: state[f"training/{name}"] for name in ("keys", "bins")},
        rows=metric.reliability().counts.sum(),
        kernel=model.get_weights()[0],
        last_kernel=model.get_weights()[-2],
    )


if __name__ == "__main__":
    with create_scope(*sys.argv[2:]):
        train_model(sys.argv[1])
