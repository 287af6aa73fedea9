"""Picking tokens from logits, and accepting drafts."""
