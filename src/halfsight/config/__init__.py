"""Experiment settings, recipes and presets. It loads without JAX."""
