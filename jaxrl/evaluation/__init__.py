"""Answers the evaluation sets, and turns the answers into metrics."""
