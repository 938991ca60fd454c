"""Runs episodes of several turns: environments, tools, and the context that each turn is sampled in."""
