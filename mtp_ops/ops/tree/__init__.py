"""These ops build, mask and verify trees of drafts."""
