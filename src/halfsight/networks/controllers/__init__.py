"""Decentralised policies, which map observations and masks to actions."""
