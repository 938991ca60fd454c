"""Scores maths: 1 only where a teacher would mark the answer right, and 0 when in doubt."""
