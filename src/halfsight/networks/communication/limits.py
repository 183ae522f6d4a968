"""Upper bounds on the sizes of channels. This module loads without JAX."""

MAX_SLOTS = 32
MAX_EXCHANGES = 16
MAX_DIAL_BITS = 8192
# RIAL has a Q value for each of the 2**bits messages.
MAX_RIAL_BITS = 10
