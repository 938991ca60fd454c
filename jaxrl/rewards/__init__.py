"""Scoring completions."""
