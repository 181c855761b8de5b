"""The host's time for a call on the GPU whose plan is cached: `python bench/gpu_calls.py`. It needs CuPy, and no GPU.

Every call into CUDA is replaced by one that does nothing, and no kernel is compiled. So the times leave out the driver,
whose launches are counted. The arrays are CuPy's own, at made-up addresses, and PyTorch's own, whose memory is the
host's but is said to be a GPU's. A time is the thread's CPU time, in the best of many rounds of
one call on the same arrays.
"""

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cupy
import torch
from cuda.bindings import driver

from hotloop import kernels, layers, optim
from hotloop.interop import torch as ht
from hotloop.kernels.core import cuda_tensors
from hotloop.kernels.cuda.runtime import launcher

Call: TypeAlias = Callable[[], Any]

TARGET = 30  # microseconds
_addresses = itertools.count(1 << 40, 1 << 30)
_launches = collections.Counter[str]()


def _counting(name: str, result: Any = None) -> Callable[..., Any]:
    def call(*_: Any) -> Any:
        _launches[name] += 1
        return result

    return call


def _allocate(size: int) -> Any:
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(next(_addresses), size, None, 0), 0)


class _Context:
    """Stands in for a device, and for the default stream."""

    ptr = 0
    __enter__ = __exit__ = lambda *_: None


def remove_the_driver() -> None:
    cuda, context = cupy.cuda, _Context()
    cuda.set_allocator(_allocate)
    cuda.Device = cuda.get_current_stream = lambda *_: context
    cuda.runtime.getDeviceCount, cuda.runtime.getDevice, cuda.runtime.setDevice = lambda: 1, int, int
    cuda.runtime.getDeviceProperties = lambda _: {"major": 9, "minor": 0, "sharedMemPerBlockOptin": 227 << 10}
    cuda.driver.moduleLoadData, cuda.driver.moduleGetFunction, cuda.driver.funcSetAttribute = len, lambda *_: 1, max
    cuda.driver.launchKernel, launcher.Kernel.ptx = _counting("kernel"), lambda *_: ".entry nothing"
    cupy.asarray = lambda array: cupy.ndarray(array.shape, array.dtype)
    cupy.ndarray.fill = cupy.ndarray.__setitem__ = lambda *_: None
    cupy.ndarray.item, cupy.ndarray.__float__ = lambda _: 0.0, lambda _: 0.0
    success = driver.CUresult.CUDA_SUCCESS
    driver.cuGraphCreate = driver.cuGraphAddKernelNode = driver.cuGraphInstantiate = lambda *_: (success, 1)
    driver.cuGraphExecKernelNodeSetParams = _counting("changed node", (success,))
    driver.cuGraphLaunch = _counting("graph", (success,))


def disguise_tensors() -> None:
    """Have all tensors say that they are on GPU 0, whose current stream is the default one."""
    attributes = {"is_cpu": False, "is_cuda": True, "get_device": int}
    for name, value in attributes.items():
        setattr(torch.Tensor, name, value)
    torch._C._cuda_getCurrentRawStream = int


def operations(convert: Callable[[torch.Tensor], Any]) -> dict[str, Call]:
    images = [torch.empty(8, 64, 16, 16, memory_format=torch.channels_last) for _ in range(2)]
    x, dy, w, bias = map(convert, (*images, torch.empty(64, 64, 3, 3), torch.empty(64)))
    a, b, *adam = (convert(torch.empty(256, 256)) for _ in range(6))
    return {
        "conv": lambda: kernels.conv(x, w, bias, padding=1, activation="relu"),
        "conv_backward": lambda: kernels.conv_backward(dy, x, w, padding=1),
        "matmul": lambda: kernels.matmul(a, b),
        "huber_loss": lambda: kernels.huber_loss(a, b),
        "adam_step": lambda: kernels.adam_step(*adam, 5),
    }


def larger_calls() -> dict[str, Call]:
    x, w = torch.empty(8, 64, 16, 16, memory_format=torch.channels_last), torch.empty(64, 64, 3, 3)
    param = optim.Parameter(*(cupy.ndarray((256, 256), "f") for _ in range(2)))
    opt = optim.Adam([param])
    opt.state[param] = {"step": 0} | {name: cupy.ndarray((256, 256), "f") for name in ("exp_avg", "exp_avg_sq")}
    hidden = [layers.DenseLayer(64, activation="relu") for _ in range(19)]
    net = layers.MultiLayerNetwork([*hidden, layers.OutputLayer(10)], input_shape=(64,), device="cuda")
    data, labels = torch.zeros(32, 64).numpy(), torch.zeros(32, dtype=torch.int64).numpy()
    return {
        "`interop.torch.conv`": lambda: ht.conv(x, w, padding=1),
        "`Adam.step`": opt.step,
        "`output` of 20 dense layers": lambda: net.output(data),
        "`compute_gradient_and_score` of those": lambda: net.compute_gradient_and_score(data, labels),
    }


def settle(call: Call) -> None:
    """Make a call's plan and its graph, and leave the graph with this call's addresses, since calls share plans."""
    for _ in range(3):
        call()


def microseconds(calls: Sequence[Call], rounds: int, count: int = 10) -> dict[Call, float]:
    """The best time of each call. They take turns, so that a busy spell of the machine costs all the same rounds."""
    best = dict.fromkeys(calls, math.inf)
    for call in [*calls] * rounds:
        settle(call)
        start = time.thread_time()
        for _ in range(count):
            call()
        best[call] = min(best[call], (time.thread_time() - start) / count * 1e6)
    return best


def launches(call: Call) -> str:
    settle(call)
    _launches.clear()
    call()
    return ", ".join(f"{count} {name}{'s' * (count > 1)}" for name, count in _launches.items())


def main(rounds: int = 300) -> None:
    remove_the_driver()
    disguise_tensors()
    with_arrays, with_tensors, others = operations(cuda_tensors.as_array), operations(lambda x: x), larger_calls()
    cupy.cuda.set_allocator(functools.cache(_allocate))  # as from the pool, each call gets the addresses of the last
    best = microseconds([*with_arrays.values(), *with_tensors.values(), *others.values()], rounds)
    print(f"Microseconds, with CuPy {cupy.__version__} and PyTorch {torch.__version__}. The target is {TARGET}.\n")
    print("| Operation | Launches | CuPy's arrays | PyTorch's tensors |\n|---|---|--:|--:|")
    for name, call in with_arrays.items():
        print(f"| `{name}` | {launches(call)} | {best[call]:.0f} | {best[with_tensors[name]]:.0f} |")
    print("\n| Call | Launches | Time |\n|---|---|--:|")
    for name, call in others.items():
        print(f"| {name} | {launches(call)} | {best[call]:.0f} |")


if __name__ == "__main__":
    main()
