"""Lays out the engine's cache, estimates its memory, and moves its pages between pools of different sizes."""
