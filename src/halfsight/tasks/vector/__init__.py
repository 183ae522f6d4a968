"""Python environments, stepped in worker processes as one vector environment."""
