"""The compiled parts of training: rollouts, replay, updates and evaluation."""
