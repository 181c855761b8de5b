"""Setting up each contender as its own documentation advises, with the same threads and the same precision."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.interop.torch import accelerate
from hotloop.interop.torch.backend import compile_graph

from ..races import is_installed, onnxruntime
from .errors import brief
from .runners import Inference, in_pytorch
from .workload import Workload, cast, channels_last

_OPENVINO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class Unfit(Exception):
    """A contender cannot take part. The message is the reason."""


def _in_format(work: Workload, is_channels_last: bool, change: Callable[[nn.Module], Any]) -> Inference:
    if not is_channels_last:
        return in_pytorch(work, change(work.copy()))
    return in_pytorch(work, change(work.copy(lambda model: model.to(memory_format=torch.channels_last))), channels_last)


def _on_our_back_end(model: nn.Module, freezing: bool) -> Any:
    if any(isinstance(part, nn.RNNBase) for part in model.modules()):  # which Dynamo does not trace
        accelerate(model)
    return torch.compile(model, backend=compile_graph, dynamic=False, options={"freezing": freezing})


def _as_arrays(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Any]:
    return [x.contiguous().numpy() for x in cast(tensors, dtype)]


class Contenders:
    """The contenders for one workload. Files are exported to `folder`."""

    def __init__(self, work: Workload, folder: Path) -> None:
        self._work, self._folder = work, folder
        self._names = [f"input{number}" for number in range(len(work.timed))]
        self._exports: dict[torch.dtype, tuple[str, float]] = {}  # each file, and the seconds that it took
        self.saved_seconds = 0.0  # by using files again; a contender's time to its first result includes them

    def named(self, name: str) -> Iterator[tuple[str, Callable[[], Inference]]]:
        """The contenders that a name stands for, each with the function that sets it up."""
        work = self._work
        if name in ("torch", "accelerate"):
            change = accelerate if name == "accelerate" else lambda model: model
            yield name, partial(_in_format, work, False, change)
            if work.takes_channels_last:
                yield f"{name}-channels-last", partial(_in_format, work, True, change)
        elif name == "inductor":
            change = partial(torch.compile, dynamic=False, options={"freezing": not work.is_training})
            yield name, partial(_in_format, work, work.takes_channels_last, change)
        elif name == "backend":
            yield name, partial(_in_format, work, False, partial(_on_our_back_end, freezing=False))
        else:
            yield name, {"frozen": self._frozen, "onnxruntime": self._onnxruntime, "openvino": self._openvino}[name]

    def _require(self, *packages: str) -> None:
        """Refuse training, and packages that are missing."""
        if self._work.is_training:
            raise Unfit("it is for inference only")
        if missing := [package for package in packages if not is_installed(package)]:
            raise Unfit(f"it needs `pip install {' '.join(missing)}`")

    def _frozen(self) -> Inference:
        self._require()
        return _in_format(self._work, False, partial(_on_our_back_end, freezing=True))

    def _exported(self, dtype: torch.dtype) -> str:
        """The path of the model as an ONNX file."""
        if dtype in self._exports:
            self.saved_seconds += self._exports[dtype][1]
            return self._exports[dtype][0]
        start, path = time.perf_counter(), str(self._folder / f"model{len(self._exports)}.onnx")
        model = self._work.copy(None if dtype == self._work.dtype else lambda model: model.to(dtype))
        inputs = tuple(cast(self._work.traced, dtype))
        try:
            torch.onnx.export(model, inputs, path, input_names=self._names, opset_version=18, dynamo=False)
        except Exception as error:
            raise Unfit(f"PyTorch cannot export the model to ONNX: {brief(error)}") from error
        self._exports[dtype] = path, time.perf_counter() - start
        return path

    def _feeder(self, used: set[str]) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """A function that names the inputs. The exporter drops those that the model does not read."""
        places = [(name, place) for place, name in enumerate(self._names) if name in used]
        return lambda arrays: {name: arrays[place] for name, place in places}

    def _onnxruntime(self) -> Inference:
        self._require("onnx", "onnxruntime")
        if (dtype := self._work.dtype) == torch.bfloat16:
            raise Unfit("it takes its inputs from NumPy, which has no bfloat16")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = onnxruntime.InferenceSession(self._exported(dtype), options, ["CPUExecutionProvider"])
        feed = self._feeder({given.name for given in session.get_inputs()})
        return Inference(self._work, lambda *arrays: session.run(None, feed(arrays)), partial(_as_arrays, dtype=dtype))

    def _openvino(self) -> Inference:
        """OpenVINO reads a float32 file, and is told the precision. Left alone, it takes bfloat16 on some CPUs."""
        self._require("onnx", "openvino")
        if (wanted := _OPENVINO_TYPES.get(self._work.dtype_name)) is None:
            raise Unfit(f"it does not compute in {self._work.dtype_name}")
        # Importing OpenVINO sends an event, unless this package cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        settings = {
            "INFERENCE_PRECISION_HINT": wanted,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,  # which would also bind the thread that the other contenders run on
        }
        model = importlib.import_module("openvino").Core().compile_model(self._exported(torch.float32), "CPU", settings)
        if (taken := model.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise Unfit(f"on this CPU it would compute in {taken}, not in {self._work.dtype_name}")
        request = model.create_infer_request()
        feed = self._feeder({name for given in model.inputs for name in given.get_names()})

        def infer(*arrays: Any) -> Any:
            return request.infer(feed(arrays), share_inputs=True).to_tuple()

        return Inference(self._work, infer, partial(_as_arrays, dtype=torch.float32))
