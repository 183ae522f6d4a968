"""The migration from format 1, which release 0.1.0 wrote, to the current format."""
