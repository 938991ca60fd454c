"""Runs the policy, the critic and reward models: forward passes, gradients and the optimiser."""
