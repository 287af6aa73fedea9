"""Checkpoints store weights in these formats. ``base.py`` has their interface."""
