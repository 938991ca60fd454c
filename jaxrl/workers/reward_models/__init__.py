"""Rewards whose model runs on the run's own mesh."""
