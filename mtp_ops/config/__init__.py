"""The settings that users write."""
