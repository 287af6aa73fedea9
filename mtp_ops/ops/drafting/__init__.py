"""A drafter's inputs, and the history from which they come."""
