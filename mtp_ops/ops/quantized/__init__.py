"""Quantised weights: their codes and scales, the layout that the kernels read, and the linear."""
