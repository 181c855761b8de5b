"""Deeplearning4j's preprocessors, and its vertices that hold no layer."""

from collections.abc import Callable
from typing import Any

from hotloop import layers as L
from hotloop.layers import preprocessors as P

from .entries import Entry, tagged
from .layers import Place


def image(e: Entry) -> tuple[int, ...]:
    depth = [e.count("inputDepth")] if "inputDepth" in e else []
    return e.count("numChannels", 1), *depth, e.count("inputHeight"), e.count("inputWidth")


def _flattening(e: Entry) -> tuple[tuple[int, ...], bool]:
    return image(e), e.get("format", "NCHW") == "NHWC" or not e.first("isNCDHW", "ncdhw", default=True)


_PREPROCESSORS: dict[str, Callable[[Entry], L.Layer]] = {
    **dict.fromkeys(("cnntofeedforward", "cnn3dtofeedforward"), lambda e: P.CnnToFeedForward(*_flattening(e))),
    **dict.fromkeys(("feedforwardtocnn", "feedforwardtocnn3d"), lambda e: P.FeedForwardToCnn(*_flattening(e))),
    "cnntornn": lambda e: P.CnnToRnn(image(e)),
    "rnntocnn": lambda e: P.RnnToCnn(image(e)),
    "rnntofeedforward": lambda e: P.RnnToFeedForward(),
    "feedforwardtornn": lambda e: P.FeedForwardToRnn(),
    "composableinput": lambda e: P.Composable([preprocessor(tagged(step)) for step in e.get("inputPreProcessors")]),
}


def preprocessor(e: Entry) -> L.Layer:
    return e.find(_PREPROCESSORS, "preprocessor", suffix="preprocessor")(e)


def _subset(e: Entry, place: Place) -> L.GraphVertex:
    if place.axes([1]) != [2 if len(place.shape) == 2 else 1]:
        raise ValueError(f"hotloop cannot map a {e.name} on channels-last data")
    return L.SubsetVertex(e.get("from"), e.get("to"))


def _reshape(e: Entry, place: Place) -> L.GraphVertex:
    order, of_mask = e.get("reshapeOrder", "c"), e.shape("maskShape") if "maskShape" in e else None
    return L.ReshapeVertex(e.shape("newShape"), order, of_mask, data_format=place.formats.names)


def _merge(e: Entry, place: Place) -> L.GraphVertex:
    axes = place.axes([e.get("mergeAxis")] if "mergeAxis" in e and len(place.shape) > 1 else None)
    return L.MergeVertex(*axes or ())


KINDS: dict[str, Callable[[Entry, Place], Any]] = {  # without the last "vertex"
    "merge": _merge,
    "elementwise": lambda e, _: L.ElementWiseVertex(e.get("op").lower()),
    "subset": _subset,
    "stack": lambda e, _: L.StackVertex(),
    "unstack": lambda e, _: L.UnstackVertex(e.get("from"), e.get("stackSize")),
    "scale": lambda e, _: L.ScaleVertex(e.get("scaleFactor")),
    "shift": lambda e, _: L.ShiftVertex(e.get("shiftFactor")),
    "reshape": _reshape,
    "l2normalize": lambda e, place: L.L2NormalizeVertex(place.axes(e.get("dimension", None)), e.get("eps", 1e-8)),
    "l2": lambda e, _: L.L2Vertex(e.get("eps", 1e-8)),
    "poolhelper": lambda e, _: L.PoolHelperVertex(),
    "preprocessor": lambda e, _: L.PreprocessorVertex(preprocessor(e.child("preProcessor"))),
    "lasttimestep": lambda e, _: L.LastTimeStepVertex(e.get("maskArrayInputName", None)),
    "reversetimeseries": lambda e, _: L.ReverseTimeSeriesVertex(e.get("maskArrayInputName", None)),
    "duplicatetotimeseries": lambda e, _: L.DuplicateToTimeSeriesVertex(e.get("inputName")),
}
