"""Layers, which keep parameters and call the kernels, and the networks that hold them. See docs/layers.md."""

from hotloop._pickling import publish

from . import activations, constraints, distributions, initializers, noise, preprocessors, tape
from .attention import PositionEmbeddingLayer, SelfAttentionLayer
from .autoencoders import AutoEncoder, VariationalAutoencoder
from .base.layer import Layer
from .base.vertex import GraphVertex, InputVertex, LayerVertex
from .convolution import (
    Convolution1DLayer,
    Convolution3DLayer,
    ConvolutionLayer,
    Deconvolution2DLayer,
    Deconvolution3DLayer,
    DepthwiseConvolution2DLayer,
    SeparableConvolution2DLayer,
)
from .core.config import from_config
from .core.trainable import ParamSpec, Trainable
from .embedding import EmbeddingLayer, EmbeddingSequenceLayer
from .feedforward import (
    ActivationLayer,
    DenseLayer,
    DropoutLayer,
    ElementWiseMultiplicationLayer,
    MaskLayer,
    PReLU,
    RepeatVector,
)
from .frozen import FrozenLayer, FrozenLayerWithBackprop, FrozenVertex
from .join_vertices import ElementWiseVertex, L2Vertex, MergeVertex, StackVertex
from .networks.chain import MultiLayerNetwork
from .networks.graph import ComputationGraph
from .normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    LocalResponseNormalization,
    RMSNormalization,
)
from .output import (
    BaseOutputLayer,
    CenterLossOutputLayer,
    Cnn3DLossLayer,
    CnnLossLayer,
    LossLayer,
    OutputLayer,
    RnnLossLayer,
    RnnOutputLayer,
)
from .pooling import GlobalPoolingLayer, Subsampling1DLayer, Subsampling3DLayer, SubsamplingLayer
from .recurrent import GRU, LSTM, CellLayer, GravesLSTM, RecurrentLayer, SimpleRnn
from .resizing import (
    Cropping1DLayer,
    Cropping2DLayer,
    Cropping3DLayer,
    SpaceToBatch,
    SpaceToDepth,
    Upsampling1D,
    Upsampling2D,
    Upsampling3D,
    ZeroPadding1DLayer,
    ZeroPadding3DLayer,
    ZeroPaddingLayer,
)
from .samediff import SameDiffGraphVertex, SameDiffLambdaLayer, SameDiffLambdaVertex, SameDiffLayer
from .scan import SelectiveScanLayer
from .tape_output import OCNNOutputLayer, SameDiffOutputLayer, Yolo2OutputLayer
from .time_vertices import DuplicateToTimeSeriesVertex, LastTimeStepVertex, ReverseTimeSeriesVertex
from .unary_vertices import (
    L2NormalizeVertex,
    PoolHelperVertex,
    PreprocessorVertex,
    ReshapeVertex,
    ScaleVertex,
    ShiftVertex,
    SubsetVertex,
    UnstackVertex,
)
from .wrappers import (
    BidirectionalLayer,
    GravesBidirectionalLSTM,
    LastTimeStepLayer,
    MaskZeroLayer,
    TimeDistributedLayer,
)

__all__ = [
    "GRU",
    "LSTM",
    "ActivationLayer",
    "AutoEncoder",
    "BaseOutputLayer",
    "BatchNormalization",
    "BidirectionalLayer",
    "CellLayer",
    "CenterLossOutputLayer",
    "Cnn3DLossLayer",
    "CnnLossLayer",
    "ComputationGraph",
    "Convolution1DLayer",
    "Convolution3DLayer",
    "ConvolutionLayer",
    "Cropping1DLayer",
    "Cropping2DLayer",
    "Cropping3DLayer",
    "Deconvolution2DLayer",
    "Deconvolution3DLayer",
    "DenseLayer",
    "DepthwiseConvolution2DLayer",
    "DropoutLayer",
    "DuplicateToTimeSeriesVertex",
    "ElementWiseMultiplicationLayer",
    "ElementWiseVertex",
    "EmbeddingLayer",
    "EmbeddingSequenceLayer",
    "FrozenLayer",
    "FrozenLayerWithBackprop",
    "FrozenVertex",
    "GlobalPoolingLayer",
    "GraphVertex",
    "GravesBidirectionalLSTM",
    "GravesLSTM",
    "GroupNormalization",
    "InputVertex",
    "L2NormalizeVertex",
    "L2Vertex",
    "LastTimeStepLayer",
    "LastTimeStepVertex",
    "Layer",
    "LayerNormalization",
    "LayerVertex",
    "LocalResponseNormalization",
    "LossLayer",
    "MaskLayer",
    "MaskZeroLayer",
    "MergeVertex",
    "MultiLayerNetwork",
    "OCNNOutputLayer",
    "OutputLayer",
    "PReLU",
    "ParamSpec",
    "PoolHelperVertex",
    "PositionEmbeddingLayer",
    "PreprocessorVertex",
    "RMSNormalization",
    "RecurrentLayer",
    "RepeatVector",
    "ReshapeVertex",
    "ReverseTimeSeriesVertex",
    "RnnLossLayer",
    "RnnOutputLayer",
    "SameDiffGraphVertex",
    "SameDiffLambdaLayer",
    "SameDiffLambdaVertex",
    "SameDiffLayer",
    "SameDiffOutputLayer",
    "ScaleVertex",
    "SelectiveScanLayer",
    "SelfAttentionLayer",
    "SeparableConvolution2DLayer",
    "ShiftVertex",
    "SimpleRnn",
    "SpaceToBatch",
    "SpaceToDepth",
    "StackVertex",
    "Subsampling1DLayer",
    "Subsampling3DLayer",
    "SubsamplingLayer",
    "SubsetVertex",
    "TimeDistributedLayer",
    "Trainable",
    "UnstackVertex",
    "Upsampling1D",
    "Upsampling2D",
    "Upsampling3D",
    "VariationalAutoencoder",
    "Yolo2OutputLayer",
    "ZeroPadding1DLayer",
    "ZeroPadding3DLayer",
    "ZeroPaddingLayer",
    "activations",
    "constraints",
    "distributions",
    "from_config",
    "initializers",
    "noise",
    "preprocessors",
    "tape",
]

publish(globals())
