"""A module for each op family: schema, checks, fake, reference and CUDA launch."""
