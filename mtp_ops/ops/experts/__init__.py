"""Routes tokens to experts, and runs the experts that they chose."""
