"""DDPG, MADDPG, the Meta-agent, DDPG-OC and MADDPG-M."""
