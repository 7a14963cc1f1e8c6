"""Numerical routines, as pure functions of arrays."""
