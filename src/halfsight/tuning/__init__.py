"""Hyperparameter search with Optuna, on the runners of `halfsight.studies`."""
