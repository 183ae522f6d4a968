"""A simulator of the battles in the StarCraft Multi-Agent Challenge (SMAC)."""
