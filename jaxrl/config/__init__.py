"""The run config: its types, YAML and overrides."""
