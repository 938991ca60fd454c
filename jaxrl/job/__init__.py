"""Opens and checks everything that a config names."""
