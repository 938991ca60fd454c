"""Scores answers with the scorers of reasoning-gym."""
