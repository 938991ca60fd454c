"""Trains agents: the user's function drives the model through the endpoint, and each of its calls is a turn."""
