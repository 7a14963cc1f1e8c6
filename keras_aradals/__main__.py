"""`python -m keras_aradals` is `keras-aradals`."""

from keras_aradals.cli.main import run

if __name__ == "__main__":
    run()
