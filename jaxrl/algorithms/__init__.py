"""Turns prompts into the loss terms of a step, by reinforcement learning or from given text."""
