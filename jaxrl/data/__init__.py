"""Turns rows of a data set into prompts, and episodes into packed micro-batches."""
