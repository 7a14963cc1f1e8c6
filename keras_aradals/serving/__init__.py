"""Putting a calibrated model to work."""
