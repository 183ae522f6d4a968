"""Channels: the only way in which information passes between agents."""
