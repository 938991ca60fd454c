"""Runs environments that were written for TRL, in the style of Gym, or for OpenEnv."""
