"""Holds the settings that users write."""
