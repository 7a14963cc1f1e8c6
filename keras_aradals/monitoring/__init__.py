"""Drift detection and accuracy estimation on unlabelled inputs."""
