"""The command line, a thin layer over the Python API. It loads without JAX."""
