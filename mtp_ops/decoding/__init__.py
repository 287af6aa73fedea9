"""The speculative decoding loop. It knows no model library: see ``model.py`` for what it needs."""
