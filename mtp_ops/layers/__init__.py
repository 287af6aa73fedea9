"""Layers that hold state or read weights, in place of a model library's own."""
