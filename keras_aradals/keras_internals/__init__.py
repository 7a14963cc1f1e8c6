"""Every use of something that Keras does not document.

Each use says why no public name will do, and has a test in `tests/keras_internals` that fails by
name when Keras changes it. A model is changed for the duration of one call only, so a checkpoint,
an error or an interrupt always finds an unmodified model.
"""
