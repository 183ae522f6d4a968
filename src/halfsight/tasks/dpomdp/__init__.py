"""Tabular Dec-POMDPs, and the `.dpomdp` file format."""
