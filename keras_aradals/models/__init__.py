"""Any Keras classifier as logits, whatever its preprocessor and its last activation."""
