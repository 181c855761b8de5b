from .activations import ACTIVATIONS, activate, activate_backward
from .convolution import conv, conv_backward
from .linear import matmul, matmul_backward
