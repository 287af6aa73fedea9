"""Speculative decoding itself: proposers make drafts, and samplers accept them."""
