"""Label-preserving random changes to inputs, written once on `keras.ops`."""
