"""The only code that imports transformers: checkpoints, the model adapter and the decoder."""
