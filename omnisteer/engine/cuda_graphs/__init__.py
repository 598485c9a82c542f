"""The decoding step as a CUDA graph."""
