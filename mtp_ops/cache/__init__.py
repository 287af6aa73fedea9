"""The state that requests leave in the layers, and the blocks in which it lies."""
