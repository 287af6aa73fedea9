"""Draft trees: their masks, growth, pruning and acceptance."""
