"""The run directory: configs, logs, policy files, checkpoints and migrations."""
