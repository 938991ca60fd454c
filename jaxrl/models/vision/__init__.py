"""The vision tower, and what goes into it and comes out."""
