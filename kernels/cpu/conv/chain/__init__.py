"""A depthwise convolution fused with the 1 x 1 convolutions before and after it."""
