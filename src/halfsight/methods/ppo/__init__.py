"""IPPO, MAPPO and CommNet."""
