"""The host loop, the seed scheduler and stop signals."""
