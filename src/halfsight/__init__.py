"""Cooperative multi-agent reinforcement learning under partial observability."""

import lazy_loader

# __init__.pyi lists the exports. Each is imported on first use, so that `--help` and
# usage errors do not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
