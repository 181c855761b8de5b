"""The outline of a chain or a graph: its vertices in the order of the flat vector, and its order of axes."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .entries import Entry, all_tagged, tagged

_FORMAT_FIELDS = "rnnDataFormat", "outputFormat", "cnn2dDataFormat", "cnn2DFormat", "dataFormat", "format"
_INPUT = "input"  # of a chain
_MOST_INPUTS, _MOST_LINKS = 256, 10_000  # a link is an input of a vertex or a layer


class Step(NamedTuple):
    name: str
    vertex: Entry
    inputs: list[str]


class Outline(NamedTuple):
    is_graph: bool
    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    conf: Entry  # with the options of the whole network


def _as_a_hash_set(numbers: Sequence[int]) -> list[int]:
    """Small integers in the order in which Java's `HashSet` goes through them."""
    buckets = 16
    while len(numbers) > buckets * 3 // 4:
        buckets *= 2
    return sorted(numbers, key=lambda number: number % buckets)


def _sorted_as_in_dl4j(names: Sequence[str], sources: Mapping[str, Sequence[str]]) -> list[str]:
    """DL4J's topological order, by Kahn's algorithm with a queue. Files before beta3 do not store it."""
    waiting, readers = [set(sources.get(name, ())) for name in names], collections.defaultdict(list)
    for number, unsorted_sources in enumerate(waiting):
        for source in unsorted_sources:
            readers[source].append(number)
    order = [number for number, unsorted_sources in enumerate(waiting) if not unsorted_sources]
    for number in order:
        for reader in _as_a_hash_set(readers[names[number]]):
            waiting[reader].remove(names[number])
            order += [] if waiting[reader] else [reader]
    return [names[number] for number in order]


def _check_size(inputs: int, links: int) -> None:
    if not (0 < inputs <= _MOST_INPUTS and 0 < links <= _MOST_LINKS):
        raise ValueError(
            f"it must have 1 to {_MOST_INPUTS} inputs and 1 to {_MOST_LINKS} links to layers and vertices, "
            f"got {inputs} and {links}"
        )


def _graph(top: Entry) -> Outline:
    inputs, vertices, sources = top.get("networkInputs"), top.get("vertices"), top.get("vertexInputs")
    _check_size(len(inputs), max(len(vertices), sum(map(len, sources.values()))))
    order = top.get("topologicalOrderStr", None) or _sorted_as_in_dl4j([*inputs, *vertices], sources)
    seen = set(inputs)
    for name in (name for name in order if name not in inputs):
        if name in seen or name not in vertices or not seen.issuperset(sources[name]):
            raise ValueError(f"the vertex {name!r} must come once, and after all of its inputs")
        seen.add(name)
    if missing := [name for name in vertices if name not in seen]:
        raise ValueError(f"the vertex {missing[0]!r} is in a cycle, or reads an unknown name")
    steps = [Step(name, tagged(vertices[name]), sources[name]) for name in order if name not in inputs]
    return Outline(True, inputs, top.get("networkOutputs"), steps, Entry(top.get("defaultConfiguration", {})))


def outline(top: Entry) -> Outline:
    if "vertices" in top:
        return _graph(top)
    confs, before = top.get("confs"), top.get("inputPreProcessors", {})
    _check_size(1, len(confs))
    names = [_INPUT, *map(str, range(len(confs)))]
    if unknown := sorted(set(before) - set(names[1:])):
        raise ValueError(f"a preprocessor must belong to one of the {len(confs)} layers, got one at {unknown[0]}")
    vertices = [Entry({"layerConf": c, "preProcessor": before.get(str(i))}, "LayerVertex") for i, c in enumerate(confs)]
    steps = [Step(names[i + 1], vertex, [names[i]]) for i, vertex in enumerate(vertices)]
    return Outline(False, [_INPUT], names[-1:], steps, Entry(confs[0]))


def data_format(top: Entry) -> list[str]:
    """The `data_format` with which our network takes the arrays that Deeplearning4j's takes."""
    found = set()
    for e in all_tagged(top.raw):
        named = {value for field in _FORMAT_FIELDS if isinstance(value := e.get(field, None), str)}
        if e.kind.startswith("subsampling1d"):
            named = {{"NCHW": "NCW", "NHWC": "NWC"}.get(value, value) for value in named}
        elif "1d" in e.kind or "3d" in e.kind or e.kind == "batchnormalization":
            named -= {"NCHW"}  # a default that they inherit, or have on any input
        found |= named
    for first, last in ("NCW", "NWC"), ("NCHW", "NHWC"), ("NCDHW", "NDHWC"):
        if first in found and last in found:
            raise ValueError(f"hotloop cannot map a network that mixes the formats {first} and {last}")
    return [name for name in ("NHWC", "NDHWC") if name in found] + ([] if "NWC" in found else ["NFT"])
