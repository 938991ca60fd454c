"""Defines the vision tower, its inputs and its outputs."""
