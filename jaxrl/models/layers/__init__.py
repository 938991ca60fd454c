"""Defines the layers that the decoder is made of, with one module for each kind."""
