"""Pure array maths, which knows nothing of models, meshes or trainers."""
