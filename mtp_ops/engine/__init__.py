"""The engine: it schedules requests, runs the model on them, and knows no model library."""
