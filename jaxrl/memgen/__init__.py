"""Implements MemGen's latent memory (arXiv:2509.24704), on the engine, the model runner and the training loop."""
