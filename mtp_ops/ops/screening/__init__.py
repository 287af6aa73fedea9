"""Finds an LM head's argmax while reading only part of its weight.

A *screen* is a quantised prefilter: it scores every vocabulary row from a low-bit copy of the
weight. Its *survivors* are the candidate rows that could still win, and only they are rescored.
"""
