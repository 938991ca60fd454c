"""Scores code: a program runs in a sandbox, and is judged outside it."""
