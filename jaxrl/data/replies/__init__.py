"""Reads a model's replies, whichever way its family marks thoughts, answers and tool calls."""
