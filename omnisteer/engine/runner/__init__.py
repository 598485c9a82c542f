"""Runs the model: forward passes, KV caches, layer hooks and CPU kernels."""
