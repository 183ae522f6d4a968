"""The types that tasks, methods and the training loop share."""
