"""Computes losses and advantages, as pure array maths that knows nothing of models, meshes or trainers."""
