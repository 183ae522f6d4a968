"""Agent networks, mixers, critics, channels and controllers."""
