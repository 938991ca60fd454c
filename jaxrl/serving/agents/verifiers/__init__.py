"""Plays the environments of verifiers, as an agent. Its modules import that package."""
