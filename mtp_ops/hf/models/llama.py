"""Llama 2 and 3, and models of their shape, such as SmolLM2."""

from mtp_ops.hf.families import Family

FAMILY = Family("llama")
