"""Adapters that present external environments as tasks, one for each library."""
