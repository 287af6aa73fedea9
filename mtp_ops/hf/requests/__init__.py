"""Turns a caller's prompts and settings into the engine's requests."""
