"""Mistral."""

from mtp_ops.hf.families import Family

FAMILY = Family("mistral")
