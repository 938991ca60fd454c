"""Runs the rewards whose model is on the run's own mesh."""
