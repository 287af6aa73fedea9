"""Presents a model's layers to the engine, on our caches and ops."""
