"""Trains a drafter for a frozen model, on that model's own replies."""
