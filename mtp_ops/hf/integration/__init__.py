"""Puts the decoder behind transformers' own ``generate`` and ``generate_batch``."""
