"""Simulation time units. A tick is one StarCraft II game loop."""

TICKS_PER_SECOND = 16
TICKS_PER_STEP = 8
"""Ticks per environment step: SMAC's `step_mul`."""
TICKS_PER_SUBSTEP = 2
"""Targets, collisions and damage update once per substep; cooldowns count ticks."""
