"""Code that the adapters share: spaces, episodes, probing and error reporting."""
