"""The adapter for JaxMARL, whose environments are compiled with the learner."""
