"""Convolution: three algorithms, and the choice among them."""
