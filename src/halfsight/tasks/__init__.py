"""The problems that teams are trained on."""
