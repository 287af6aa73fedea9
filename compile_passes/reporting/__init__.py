"""Says what was fused and captured, and what was not."""
