"""Layers, which keep parameters and call the kernels, and the network that chains them. See docs/training.md."""

from .base import Layer
from .convolution import ConvolutionLayer, SubsamplingLayer
from .feedforward import ActivationLayer, DenseLayer
from .network import MultiLayerNetwork
from .normalization import BatchNormalization
from .output import OutputLayer
from .trainable import ParamSpec, Trainable

__all__ = [
    "ActivationLayer",
    "BatchNormalization",
    "ConvolutionLayer",
    "DenseLayer",
    "Layer",
    "MultiLayerNetwork",
    "OutputLayer",
    "ParamSpec",
    "SubsamplingLayer",
    "Trainable",
]
