"""Depthwise convolution, and groups of a few channels. A vector's lanes are channels."""
