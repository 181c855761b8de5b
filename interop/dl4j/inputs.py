"""The shapes of a network's inputs. A configuration does not store them, but its first layers mostly tell."""

import math
from typing import NamedTuple

from hotloop.layers.core.config import MOST_AXES
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims

from . import layers, vertices
from .entries import Entry, tagged
from .outline import Outline

_KEEP_FEATURES = "elementwise", "stack", "unstack", "scale", "shift", "l2normalize", "preprocessor"
_RANKS = {"lasttimestep": 2, "reversetimeseries": 2, "duplicatetotimeseries": 1, "poolhelper": 3}


class _Known(NamedTuple):
    """So far, on the way from an input."""

    rank: int | None = None
    features: int | None = None
    shape: Dims | None = None
    lost: bool = False  # whether what follows can tell nothing more
    resized: bool = False

    def result(self) -> Dims | None:
        if self.shape is not None or self.features is None:
            return self.shape
        return (None, self.features) if self.rank == 2 else (self.features, *[None] * ((self.rank or 1) - 1))

    def taking(self, rank: int | None, features: int | None = None, lost: bool = False) -> "_Known":
        known = self._replace(rank=self.rank or rank, features=self.features or features)
        return self if self.lost else known._replace(lost=lost or None not in known[:2])


def _through_preprocessor(known: _Known, e: Entry) -> _Known:
    kind = e.kind.removesuffix("preprocessor")
    if kind == "composableinput":
        for step in e.get("inputPreProcessors"):
            known = _through_preprocessor(known, tagged(step))
        return known
    if kind in ("rnntofeedforward", "feedforwardtornn") or known.lost:
        return known.taking(2 if kind.startswith("rnn") else 1)
    if kind.startswith(("feedforwardtocnn", "rnntocnn")):
        return known.taking(2 if kind.startswith("rnn") else 1, math.prod(vertices.image(e)))
    if not kind.startswith("cnn"):
        return known._replace(lost=True)
    shape = vertices.image(e)
    return known.taking(len(shape), shape[0])._replace(shape=None if known.resized else shape)


def _pooled_rank(e: Entry) -> int | None:
    if (last := max(e.shape("poolingDimensions") if "poolingDimensions" in e else (), default=0)) > MOST_AXES:
        raise ValueError(f"the poolingDimensions of {e.name} must be among {MOST_AXES} axes, got {last}")
    return last or None


def _through_layer(known: _Known, e: Entry, formats: Formats) -> _Known:
    key = layers.key_of(e)
    if key in layers.WRAPPERS:
        sequence = key in ("bidirectional", "timedistributed")
        return _through_layer(known.taking(2 if sequence else None), layers.wrapped(e), formats)
    if known.lost:
        return known
    if key == "embeddingsequence":
        return known._replace(shape=(None,), lost=True)
    if key == "prelu" and not known.resized and known.rank in (None, len(e.shape("inputShape"))):
        return known._replace(shape=formats.inward_shape(e.shape("inputShape")), lost=True)
    if key == "globalpooling":
        return known.taking(_pooled_rank(e))._replace(resized=True)
    kind = layers.KINDS.get(key)
    rank, keeps = (None, False) if kind is None else kind[1:]
    known = known.taking(rank, 1 if key == "embedding" else e.count("nin", 0) or None, lost=not keeps)
    return known._replace(resized=known.resized or rank is not None)


def _through_vertex(known: _Known, e: Entry, formats: Formats) -> _Known:
    kind = e.kind.removesuffix("vertex")
    if kind == "frozen":
        return _through_vertex(known, e.child("underlying"), formats)
    if "preProcessor" in e:
        known = _through_preprocessor(known, e.child("preProcessor"))
    if kind == "layer":
        return _through_layer(known, Entry(e.get("layerConf")).child("layer"), formats)
    if kind in _RANKS:
        return known.taking(_RANKS[kind])._replace(resized=True)
    return known if kind in _KEEP_FEATURES else known._replace(lost=True)


def guess(network: Outline, name: str, formats: Formats) -> Dims:
    """In our order. Lengths in time and space are left open, unless a layer fixes them."""
    reached = {name: _Known()}
    for step in network.steps:
        for source in step.inputs:
            if source in reached and step.name not in reached and not reached[source].lost:
                reached[step.name] = _through_vertex(reached[source], step.vertex, formats)
    results = [known.result() for known in sorted(reached.values(), key=lambda known: not known.lost)]
    for shape in results:
        if shape is not None:
            return shape
    raise ValueError(f"its layers do not tell the shape of the input {name!r}: give input_shape")
