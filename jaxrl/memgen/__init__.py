"""MemGen's latent memory (arXiv:2509.24704), built on the sampler, the passes and the training loop."""
