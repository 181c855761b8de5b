"""Writes what Deeplearning4j would, from the description of its formats. It shares nothing with the reader."""

import json
import struct
import zipfile

import numpy as np

TYPES = {"FLOAT": ">f4", "DOUBLE": ">f8", "HALF": ">f2", "INT": ">i4", "LONG": ">i8"}


def utf(text):
    return struct.pack(">H", len(text)) + text.encode()


def buffer(values, kind, mode):
    count = struct.pack(">q" if mode in ("LONG_SHAPE", "MIXED_DATA_TYPES") else ">i", len(values))
    return utf(mode) + count + utf(kind) + np.array(values, TYPES[kind]).tobytes()


def stream(array, kind="DOUBLE", mode="MIXED_DATA_TYPES", order="c"):
    array = np.asarray(array, order=order.upper())
    strides = [stride // array.itemsize if n > 1 else 77 for n, stride in zip(array.shape, array.strides, strict=True)]
    words = [array.ndim, *array.shape, *strides, 0, 1, ord(order)]
    return buffer(words, "LONG" if "_" in mode else "INT", mode) + buffer(array.ravel(order.upper()), kind, mode)


def obj(name, **fields):
    return {"@class": f"org.deeplearning4j.nn.conf.{name}", **fields}


def act(name, **fields):
    return {"@class": f"org.nd4j.linalg.activations.impl.Activation{name}", **fields}


def loss(name, **fields):
    return {"@class": f"org.nd4j.linalg.lossfunctions.impl.Loss{name}", **fields}


def chain(*layers, before=None, conf=None, **fields):
    confs = [{"layer": layer, "seed": 1, "miniBatch": True, **(conf or {})} for layer in layers]
    return {"confs": confs, "inputPreProcessors": before or {}, "backpropType": "Standard", **fields}


def layer_vertex(layer, before=None):
    return obj("graph.LayerVertex", layerConf={"layer": layer}, preProcessor=before)


def graph(inputs, outputs, **vertices):
    """Each vertex comes with the names of its inputs."""
    sources = {name: list(entry[1:]) for name, entry in vertices.items()}
    listed = {name: entry[0] for name, entry in vertices.items()}
    return {"networkInputs": inputs, "networkOutputs": outputs, "vertices": listed, "vertexInputs": sources}


def write(path, config, params=(), entries=None, **variant):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        empty = {"coefficients.bin": b"", "noParams.marker": b""}
        coefficients = {"coefficients.bin": stream([params], **variant)} if len(params) else empty
        for name, content in ({"configuration.json": json.dumps(config)} | coefficients | (entries or {})).items():
            file.writestr(name, content)
    return path


def nd4j(name, **fields):
    return {"@class": f"org.nd4j.linalg.{name}", **fields}


def output(**fields):
    return obj(
        "layers.OutputLayer", **{"nin": 3, "nout": 2, "activationFn": act("Identity"), "lossFn": loss("L2")} | fields
    )


def dense(**fields):
    return obj("layers.DenseLayer", **{"nin": 3, "nout": 3, "activationFn": act("TanH")} | fields)


def updater(name):
    numbers = {
        "learningRate": 0.1,
        "beta1": 0.8,
        "beta2": 0.9,
        "epsilon": 0.01,
        "momentum": 0.7,
        "rmsDecay": 0.6,
        "rho": 0.5,
    }
    return nd4j(f"learning.config.{name}", **numbers)


STEP = nd4j("schedule.StepSchedule", scheduleType="EPOCH", initialValue=0.1, decayRate=0.5, step=2.0)
