"""These ops build a drafter's inputs, and keep the history from which those come."""
