"""The Python interface: train, resume, evaluate, check, watch and export."""
