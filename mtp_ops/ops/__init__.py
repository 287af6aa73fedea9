"""Holds the ops. Each has a schema, a fake, a PyTorch reference and a CUDA kernel."""
