"""Finds what in a model the decoder would not follow, and when the model has changed."""
