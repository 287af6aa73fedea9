"""Holds each drafter's module, and the ways in which checkpoints store it."""
