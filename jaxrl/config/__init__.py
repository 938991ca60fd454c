"""Defines the run config, and loads it from YAML and overrides."""
