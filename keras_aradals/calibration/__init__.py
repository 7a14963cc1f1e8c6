"""Post-hoc calibration of a trained model on held-out data."""
