"""Times a model with and without drafts, beside transformers and the floor."""
