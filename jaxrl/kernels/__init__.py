"""Computes attention, experts and token log-probs, in bounded memory."""
