"""The `keras-aradals` command: one module for each subcommand, and their shared helpers."""
