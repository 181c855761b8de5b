"""Convolution: its algorithms, and the choice among them."""
