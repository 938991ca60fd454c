"""Trains SmolLM2-135M with jaxrl and with TRL, and compares what they learn and how long they take."""
