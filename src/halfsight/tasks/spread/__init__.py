"""Cooperative navigation (MPE simple_spread): agents cover landmarks."""
