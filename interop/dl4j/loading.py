"""Loading a network, and perhaps its optimiser, from a model file of Deeplearning4j."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hotloop import layers as L
from hotloop.kernels.core import checks
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims, feature_axis
from hotloop.layers.networks.network import Network
from hotloop.layers.networks.structure import checked_shape
from hotloop.optim import Optimizer

from . import inputs, normalizers, updaters
from .archive import Archive, opened
from .building import Builder, CustomLayers, Segment
from .entries import Entry
from .outline import Outline, data_format, outline
from .releases import CONV1D_LAYOUTS, Release


def _input_shapes(network: Outline, given: Any, formats: Formats) -> dict[str, Dims]:
    """The shape of each input in our order of axes, as given or else as inferred."""
    named = given if isinstance(given, Mapping) else {} if given is None else {network.inputs[0]: given}
    if not set(named) <= set(network.inputs) or (named is not given and named and len(network.inputs) > 1):
        raise ValueError(f"input_shape must be a dict by the names of the inputs, {network.inputs}; got {given!r}")
    return {
        name: formats.inward_shape(tuple(named[name])) if name in named else inputs.guess(network, name, formats)
        for name in network.inputs
    }


def _vertices(network: Outline, shapes: dict[str, Dims], builder: Builder) -> tuple[dict[str, Any], list[Segment]]:
    """Our vertices by name, and the segments of the flat vector. Their outputs' shapes are added to `shapes`."""
    vertices, segments = {}, []
    for step in network.steps:
        try:
            vertices[step.name] = vertex = builder.vertex(step.vertex, [shapes[name] for name in step.inputs])
            given = [shapes[name] for name in (*step.inputs, *vertex._references())]
            shapes[step.name] = vertex.output_shape(*given)
            segments += builder.segments(step.name, vertex, given)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {'vertex' if network.is_graph else 'layer'} {step.name}, {error}") from error
    return vertices, segments


def _params(archive: Archive, segments: Sequence[Segment]) -> tuple[dict[str, Any], DTypeLike]:
    """The parameters by key, and the dtype that suits them."""
    count = sum(segment.spec.size for segment in segments)
    has_none = not count and "noParams.marker" in archive
    flat = np.empty(0, np.float32) if has_none else archive.vector("coefficients.bin", count)
    if flat.size != count:
        raise ValueError(f"coefficients.bin must have the {count} parameters of the layers, got {flat.size}")
    params = {}
    for segment, end in zip(segments, np.cumsum([segment.spec.size for segment in segments], dtype=int), strict=True):
        try:
            params[segment.key] = segment.unpack(flat[end - segment.spec.size : end], segment.spec.shape)
        except ValueError as error:
            raise ValueError(f"in the parameter {segment.key}, {error}") from error
    return params, np.float64 if flat.dtype == np.float64 else np.float32


def _truncation(
    top: Entry, network: Outline, vertices: Mapping[str, Any], shapes: Mapping[str, Dims]
) -> dict[str, Any]:
    """The network's options for truncated BPTT."""
    if top.get("backpropType", "Standard") != "TruncatedBPTT":
        return {}
    timed = any(len(shapes[name]) == 2 or shapes[name] == (None,) for name in network.inputs)
    if not timed or not any(len(shapes[name]) == 2 and vertices[name]._scorer() for name in network.outputs):
        warnings.warn("truncated BPTT is left off, since the inputs or outputs are not sequences", stacklevel=4)
        return {}
    length, back = top.get("tbpttFwdLength", 20), top.get("tbpttBackLength", 20)
    return {"tbptt_length": length, "tbptt_back_length": back if back < length else None}


def _chain(vertices: Mapping[str, L.LayerVertex], shape: Dims, normalizer: Any, **options: Any) -> Network:
    before = {i: vertex.preprocessor for i, vertex in enumerate(vertices.values()) if vertex.preprocessor is not None}
    if normalizer is not None:
        before[0] = L.preprocessors.Composable([normalizer, before[0]]) if 0 in before else normalizer
    return L.MultiLayerNetwork([v.layer for v in vertices.values()], input_shape=shape, preprocessors=before, **options)


def _graph(
    network: Outline, vertices: Mapping[str, Any], shapes: Mapping[str, Dims], normalizer: Any, **options: Any
) -> Network:
    first, entries = network.inputs[0], dict[str, Any]()
    name = first if normalizer is None else f"{first} normalised"
    if normalizer is not None:
        entries[name] = L.PreprocessorVertex(normalizer), first
    for step in network.steps:
        entries[step.name] = vertices[step.name], [name if source == first else source for source in step.inputs]
    return L.ComputationGraph(entries, inputs=shapes, outputs=network.outputs, **options)


def _load(
    archive: Archive, release: Release, input_shape: Any, dtype: Any, custom: Any, normalizer: str
) -> tuple[Network, list[Segment]]:
    top = release.configuration
    network, formats = outline(top), Formats(data_format(top))
    shapes = _input_shapes(network, input_shape, formats)
    given = {name: formats.outward_shape(shape) for name, shape in shapes.items()}
    rank = len(shapes[network.inputs[0]]) + 1
    vertices, segments = _vertices(network, shapes, Builder(formats, release, custom or {}))
    params, stored = _params(archive, segments)
    features = given[network.inputs[0]][0] if formats.inward_axis(1, rank) == feature_axis(rank) else None
    before = None if normalizer == "skip" else normalizers.read(archive, len(given), features)
    seed = checks.integer("seed", network.conf.get("seed", 0), -(2**63)) % 2**63
    options = _truncation(top, network, vertices, shapes) | {
        "seed": seed, "dtype": stored if dtype is None else dtype, "params": params,
        "mini_batch": network.conf.get("miniBatch", True), "data_format": formats.names,
    }  # fmt: skip
    if network.is_graph:
        net = _graph(network, vertices, given, before, **options)
    else:
        net = _chain(vertices, given[network.inputs[0]], before, **options)
    counts = top.get("iterationCount", 0) or network.conf.get("iterationCount", 0), top.get("epochCount", 0)
    net._clock = checks.integer("iterationCount", counts[0], 0), checks.integer("epochCount", counts[1], 0)
    return net, segments


def _check_arguments(
    input_shape: Any, dtype: Any, custom_layers: Any, normalizer: str, variance_includes_eps: Any, conv1d_layout: Any
) -> None:
    checks.choice("normalizer", normalizer, ("apply", "skip"))
    if variance_includes_eps is not None:
        checks.flag("variance_includes_eps", variance_includes_eps)
    if conv1d_layout is not None:
        checks.choice("conv1d_layout", conv1d_layout, CONV1D_LAYOUTS)
    shapes = input_shape.values() if isinstance(input_shape, Mapping) else [] if input_shape is None else [input_shape]
    for shape in shapes:
        checked_shape("input_shape", shape)
    if dtype is not None and not any(dtype == real for real in checks.REALS):
        raise TypeError(f"dtype must be float32, float64 or None, got {dtype!r}")
    if custom_layers is not None and not (
        isinstance(custom_layers, Mapping) and all(map(callable, custom_layers.values()))
    ):
        raise TypeError(f"custom_layers must be a dict of functions by class name, got {custom_layers!r}")


def load(
    path: str | os.PathLike[str],
    *,
    input_shape: Sequence[int | None] | Mapping[str, Sequence[int | None]] | None = None,
    dtype: DTypeLike | None = None,
    custom_layers: CustomLayers | None = None,
    normalizer: str = "apply",
    variance_includes_eps: bool | None = None,
    conv1d_layout: str | None = None,
) -> Any:
    """The `MultiLayerNetwork` or `ComputationGraph` in a zip of `ModelSerializer`. It takes DL4J's order of axes.

    `input_shape`, or for a graph a dict of them, is needed only where the first layers do not tell it. `custom_layers`
    has, by Java class name, functions from a configuration's dict to a layer, a vertex or a preprocessor. A saved
    normaliser becomes part of the network, or is refused, unless `normalizer` is "skip".

    The last two options say what a file cannot, and one that needs them is refused without: whether batch norm's stored
    variance has eps in it, and whether 1-D convolutions have their weights as in "beta7" or as in "M1".
    """
    _check_arguments(input_shape, dtype, custom_layers, normalizer, variance_includes_eps, conv1d_layout)
    with opened(path) as archive:
        release = Release(archive, variance_includes_eps, conv1d_layout)
        return _load(archive, release, input_shape, dtype, custom_layers, normalizer)[0]


def load_with_optimizer(
    path: str | os.PathLike[str],
    *,
    input_shape: Sequence[int | None] | Mapping[str, Sequence[int | None]] | None = None,
    dtype: DTypeLike | None = None,
    custom_layers: CustomLayers | None = None,
    normalizer: str = "apply",
    variance_includes_eps: bool | None = None,
    conv1d_layout: str | None = None,
) -> tuple[Any, Optimizer]:
    """`load`, and an optimiser with the layers' updaters and their saved state, so that training goes on."""
    _check_arguments(input_shape, dtype, custom_layers, normalizer, variance_includes_eps, conv1d_layout)
    with opened(path) as archive:
        release = Release(archive, variance_includes_eps, conv1d_layout)
        net, segments = _load(archive, release, input_shape, dtype, custom_layers, normalizer)
        return net, updaters.optimizer(archive, release, net, segments)
