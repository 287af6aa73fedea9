"""Matchers that the rewrites share. They read Inductor's functional, decomposed ATen graph."""
