"""Lays out the engine's cache, and moves its pages between pools of different sizes."""
