"""Defines the decoder that all models share, and the families that configure it."""
