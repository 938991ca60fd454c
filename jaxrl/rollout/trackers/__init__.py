"""The host's bookkeeping for the engine: which request waits, where each episode runs, and what has come back."""
