"""Scores completions."""
