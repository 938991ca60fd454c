"""Generates completions: an engine with continuous batching and a paged KV cache. Start reading at `engine.py`."""
