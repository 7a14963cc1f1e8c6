"""Trains with a backup in DIRECTORY, and kills itself at STAGE: killed_run.py DIRECTORY STAGE."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
from callbacks.test_state import build_model, train_model

import keras_aradals as ka
from keras_aradals.attacks.queue import AttackQueue


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def write_partial_file(file, **_):
    file.write(b"PK")
    file.flush()
    kill_process()


def flush_unless_training(queue, flush=AttackQueue.flush):
    return kill_process() if queue.num_pending == 96 else flush(queue)


if __name__ == "__main__":
    directory, stage = Path(sys.argv[1]), sys.argv[2]
    if stage == "ranking":
        AttackQueue.flush = flush_unless_training
    if stage == "save":
        np.savez = write_partial_file
    callback = ka.ARAdaLS(3)
    train_model(build_model(), [keras.callbacks.BackupAndRestore(directory / "backup"), callback])
    callback.save_state(directory / "state.npz")
