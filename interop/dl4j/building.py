"""Building our vertices from Deeplearning4j's configurations, and listing what its flat vector holds for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hotloop import layers as L
from hotloop.layers.base.unit import tree
from hotloop.layers.base.vertex import Unit
from hotloop.layers.core import shapes as dims
from hotloop.layers.core.config import MOST_TWO_WAYS
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims
from hotloop.layers.embedding import Embedding
from hotloop.layers.networks.allocation import make_slots

from . import layers, settings, storage, vertices
from .entries import Entry
from .layers import Place
from .releases import Release

CustomLayers: TypeAlias = Mapping[str, Callable[[dict[str, Any]], Any]]


class Origin(NamedTuple):
    """The configuration that a unit with parameters was made from, and how those parameters are stored."""

    layer: Entry
    conf: Entry
    storage: storage.Storage


class Segment(NamedTuple):
    """One parameter's part of Deeplearning4j's flat vector."""

    key: str  # in the network
    local_key: str  # in its layer
    spec: L.ParamSpec
    unpack: storage.Unpack
    origin: Origin
    node: str
    skipped: bool  # whether the backward pass leaves it out


class Builder:
    """Makes the vertices of one network, and remembers each unit's origin."""

    def __init__(self, formats: Formats, release: Release, custom: CustomLayers) -> None:
        self._formats, self._release, self._custom = formats, release, custom
        self._origins: dict[int, tuple[Unit, Origin]] = {}  # by the unit's id

    def _from_custom_layers(self, e: Entry) -> tuple[Any, storage.Storage | None] | None:
        """The unit and any storage that the user's `custom_layers` gives for this class, or None if it has no entry."""
        if (hook := self._custom.get(e.name, self._custom.get(e.simple_name))) is None:
            return None
        made = hook(e.raw)
        unit, layout = made if isinstance(made, tuple) else (made, None)
        if not isinstance(unit, L.Layer | L.GraphVertex):
            raise ValueError(f"custom_layers must give a layer or a vertex for {e.name}, got {type(unit).__name__}")
        return unit, layout

    def _register(
        self, unit: Unit, e: Entry, conf: Entry, shapes: Sequence[Dims], custom_layout: storage.Storage | None
    ) -> None:
        """Give a unit with parameters its training settings, and remember its origin."""
        unit.output_shape(*shapes)
        if not make_slots(unit, shapes):
            return
        for name, value in settings.of(e, conf, unit).items():
            if getattr(unit, name) is None:
                setattr(unit, name, value)
        if custom_layout is not None and set(custom_layout) != set(unit._slots):
            raise ValueError(
                f"the storage of {e.name} must have the keys {list(unit._slots)}, got {list(custom_layout)}"
            )
        layout = storage.of(unit, self._formats, self._release, e, conf) if custom_layout is None else custom_layout
        self._origins[id(unit)] = unit, Origin(e, conf, layout)

    def _wrapper(self, e: Entry, conf: Entry, shape: Dims, two_ways: int) -> L.Layer:
        key = layers.key_of(e)
        if (two_ways := two_ways + (key == "bidirectional")) > MOST_TWO_WAYS:
            raise ValueError(f"bidirectional layers may be nested {MOST_TWO_WAYS} deep, but are deeper")
        inner = self._layer(layers.wrapped(e), conf, shape[1:] if key == "timedistributed" else shape, two_ways)
        wrapper = layers.WRAPPERS[key](e, inner)
        if isinstance(wrapper, L.BidirectionalLayer):
            other = self._layer(e.child("bwd", "fwd"), conf, shape, two_ways)
            if other.config | {"name": 0} != inner.config | {"name": 0}:
                raise ValueError(f"hotloop cannot map a {e.name} whose two directions differ")
            for forwards, backwards in zip(*map(tree, wrapper._directions), strict=True):
                if id(forwards) in self._origins:
                    self._origins[id(backwards)] = backwards, self._origins[id(forwards)][1]
        wrapper.name = e.get("layerName", inner.name)
        return wrapper

    def _layer(self, e: Entry, conf: Entry, shape: Dims, two_ways: int = 0) -> L.Layer:
        key, custom = layers.key_of(e), self._from_custom_layers(e)
        if custom is None and key in layers.WRAPPERS:
            return self._wrapper(e, conf, shape, two_ways)
        if custom is None and key not in layers.KINDS:
            raise ValueError(f"hotloop cannot map the layer {e.name}: custom_layers can supply it")
        layer, layout = custom or (layers.KINDS[key].make(e, Place(shape, self._formats, conf)), None)
        layer.name = layer.name or e.get("layerName", None)
        without_dropout = layer._indices() or (custom is None and key.startswith(layers.WITHOUT_DROPOUT))
        if layer.dropout is None and not without_dropout:
            layer.dropout = settings.dropout(e, conf)
        self._register(layer, e, conf, [shape], layout)
        counted = layer._slots and custom is None and not isinstance(layer, Embedding | L.PReLU)
        if counted and e.get("nin", 0) not in (0, dims.features(shape)):
            raise ValueError(f"its nIn must be the {dims.features(shape)} features of its input, got {e.get('nin')}")
        return layer

    def vertex(self, e: Entry, shapes: Sequence[Dims]) -> L.GraphVertex:
        """Our vertex for a configuration, given the shapes of its inputs."""
        kind, empty = e.kind.removesuffix("vertex"), Entry({})
        if (custom := self._from_custom_layers(e)) is not None:
            self._register(custom[0], e, empty, shapes, custom[1])
            return L.LayerVertex(custom[0]) if isinstance(custom[0], L.Layer) else custom[0]
        if kind == "frozen":
            return L.FrozenVertex(self.vertex(e.child("underlying"), shapes))
        if kind != "layer":
            return e.find(vertices.KINDS, "vertex", suffix="vertex")(e, Place(shapes[0], self._formats, empty))
        conf, before = Entry(e.get("layerConf")), None
        if "preProcessor" in e:
            given = e.child("preProcessor")
            before = (self._from_custom_layers(given) or [vertices.preprocessor(given)])[0]
        shape = shapes[0] if before is None else before.output_shape(shapes[0])
        return L.LayerVertex(self._layer(conf.child("layer"), conf, shape), before)

    def segments(self, name: str, vertex: L.GraphVertex, shapes: Sequence[Dims]) -> list[Segment]:
        """The segments of a vertex, in the order of the flat vector."""
        keys = {slot: f"{name}_{key}" for key, slot in make_slots(vertex, shapes).items()}
        skipped = any(isinstance(unit, L.FrozenLayer | L.FrozenVertex) for unit in tree(vertex))
        owners = [self._origins[id(unit)] for unit in tree(vertex) if id(unit) in self._origins]
        return [
            Segment(keys[unit._slots[key]], key, unit._slots[key].spec, unpack, origin, name, skipped)
            for unit, origin in owners
            for key, unpack in origin.storage.items()
        ]
