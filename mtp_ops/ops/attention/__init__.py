"""Attention over a KV cache, and moves within that cache."""
