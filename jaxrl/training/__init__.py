"""Runs training: the loop, the step and the run folder."""
