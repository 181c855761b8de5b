"""Inferring the shapes of a network's inputs. A configuration does not store them, but its first layers mostly tell."""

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


class _Evidence(NamedTuple):
    """What the layers on one path from an input have shown of that input's shape."""

    rank: int | None = None
    features: int | None = None
    shape: Dims | None = None
    finished: bool = False  # whether later layers can tell nothing more
    resized: bool = False  # whether a layer on the way may have changed the lengths

    def result(self) -> Dims | None:
        if self.shape is not None or self.features is None:
            return self.shape
        return (None, self.features) if self.rank == 2 else (self.features, *[None] * ((self.rank or 1) - 1))

    def taking(self, rank: int | None, features: int | None = None, finished: bool = False) -> "_Evidence":
        """The evidence after a layer that takes inputs of this rank, and with this number of features."""
        evidence = self._replace(rank=self.rank or rank, features=self.features or features)
        return self if self.finished else evidence._replace(finished=finished or None not in evidence[:2])


def _through_preprocessor(evidence: _Evidence, e: Entry) -> _Evidence:
    kind = e.kind.removesuffix("preprocessor")
    if kind == "composableinput":
        for step in e.get("inputPreProcessors"):
            evidence = _through_preprocessor(evidence, tagged(step))
        return evidence
    if kind in ("rnntofeedforward", "feedforwardtornn") or evidence.finished:
        return evidence.taking(2 if kind.startswith("rnn") else 1)
    if kind.startswith(("feedforwardtocnn", "rnntocnn")):
        return evidence.taking(2 if kind.startswith("rnn") else 1, math.prod(vertices.image(e)))
    if not kind.startswith("cnn"):
        return evidence._replace(finished=True)
    shape = vertices.image(e)
    return evidence.taking(len(shape), shape[0])._replace(shape=None if evidence.resized else shape)


def _pooled_rank(e: Entry) -> int | None:
    if (last := max(e.shape("poolingDimensions") if "poolingDimensions" in e else (), default=0)) > MOST_AXES:
        raise ValueError(f"the poolingDimensions of {e.name} must be among {MOST_AXES} axes, got {last}")
    return last or None


def _through_layer(evidence: _Evidence, e: Entry, formats: Formats) -> _Evidence:
    key = layers.key_of(e)
    if key in layers.WRAPPERS:
        sequence = key in ("bidirectional", "timedistributed")
        return _through_layer(evidence.taking(2 if sequence else None), layers.wrapped(e), formats)
    if evidence.finished:
        return evidence
    if key == "embeddingsequence":
        return evidence._replace(shape=(None,), finished=True)
    if key == "prelu" and not evidence.resized and evidence.rank in (None, len(e.shape("inputShape"))):
        return evidence._replace(shape=formats.inward_shape(e.shape("inputShape")), finished=True)
    if key == "globalpooling":
        return evidence.taking(_pooled_rank(e))._replace(resized=True)
    kind = layers.KINDS.get(key)
    rank, keeps = (None, False) if kind is None else kind[1:]
    evidence = evidence.taking(rank, 1 if key == "embedding" else e.count("nin", 0) or None, finished=not keeps)
    return evidence._replace(resized=evidence.resized or rank is not None)


def _through_vertex(evidence: _Evidence, e: Entry, formats: Formats) -> _Evidence:
    kind = e.kind.removesuffix("vertex")
    if kind == "frozen":
        return _through_vertex(evidence, e.child("underlying"), formats)
    if "preProcessor" in e:
        evidence = _through_preprocessor(evidence, e.child("preProcessor"))
    if kind == "layer":
        return _through_layer(evidence, Entry(e.get("layerConf")).child("layer"), formats)
    if kind in _RANKS:
        return evidence.taking(_RANKS[kind])._replace(resized=True)
    return evidence if kind in _KEEP_FEATURES else evidence._replace(finished=True)


def guess(network: Outline, name: str, formats: Formats) -> Dims:
    """The shape of an input in our order of axes. Lengths in time and space stay open unless a layer fixes them."""
    reached = {name: _Evidence()}
    for step in network.steps:
        for source in step.inputs:
            if source in reached and step.name not in reached and not reached[source].finished:
                reached[step.name] = _through_vertex(reached[source], step.vertex, formats)
    results = [evidence.result() for evidence in sorted(reached.values(), key=lambda evidence: not evidence.finished)]
    for shape in results:
        if shape is not None:
            return shape
    raise ValueError(f"its layers do not tell the shape of the input {name!r}: give input_shape")
