"""Attention and token log-probs, in bounded memory."""
