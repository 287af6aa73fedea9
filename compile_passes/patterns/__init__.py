"""Matches the parts of a graph that the rewrites share."""
