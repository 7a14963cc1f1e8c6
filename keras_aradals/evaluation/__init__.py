"""The calibration audit and its report."""
