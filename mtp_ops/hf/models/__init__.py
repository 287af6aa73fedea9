"""A file for each model family, named after its ``model_type``, that defines ``FAMILY``."""
