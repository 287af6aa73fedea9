"""These ops choose tokens from logits and accept drafts."""
