"""The machine code of the CUDA kernels' main loops, as a table: `python bench/count_instructions.py [WORD ...]`.

It needs no GPU. Each case is a public call, which is planned under the emulator but not run. The kernels that its plan
launches are compiled for each GPU and disassembled. A count is of every instruction from a loop's label to its branch,
whether or not it is executed in each iteration. It says how much a loop wastes, and nothing about time.
"""

import collections
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import cupy
import numpy as np
from ml_dtypes import bfloat16

import hotloop
from hotloop import kernels
from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.core.plan import Program, plans
from hotloop.kernels.cuda import backend
from hotloop.kernels.cuda.runtime.launcher import Kernel

sys.path += [str(Path(__file__).resolve().parent.parent / folder) for folder in ("tests", "tests/helpers")]

from gpu import emulator
from gpu.emulator import assembling

MOST_FOR_EACH_HMMA = 5  # instructions, in a loop on the tensor cores
LEAST_FFMA_SHARE = 0.4  # of the instructions, in any other loop

_LINE = re.compile(r"^(\.L_\w+):|^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)([^;]*);", re.MULTILINE)
_MOVE = re.compile(r"U?MOV\b|IMAD\.MOV\b|HFMA2\.MMA\b|CS2R\b")  # the last two are how ptxas also sets a constant


class Loop(NamedTuple):
    instructions: int
    product: str  # FFMA or HMMA
    products: int
    moves: int


def main_loop(code: str) -> Loop | None:
    """The loop of a disassembled kernel that has the most FFMA and HMMA, or None if no loop has any.

    A loop is a branch backwards. In choosing one, a product counts only for the shortest loop around it.
    """
    opcodes, labels, loops = list[str](), dict[str, int](), list[range]()
    for label, opcode, operands in _LINE.findall(code):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode.startswith("BRA"):
            loops += [range(labels[to], len(opcodes)) for to in re.findall(r"\.L_\w+", operands) if to in labels]
    loops.sort(key=len)
    products = (i for i, opcode in enumerate(opcodes) if opcode.startswith(("FFMA", "HMMA")))
    owners = collections.Counter(filter(None, (next((loop for loop in loops if i in loop), None) for i in products)))
    if not owners:
        return None
    body = [opcodes[i] for i in owners.most_common(1)[0][0]]
    product = "HMMA" if any(opcode.startswith("HMMA") for opcode in body) else "FFMA"
    moves = sum(bool(_MOVE.match(opcode)) for opcode in body)
    return Loop(len(body), product, sum(opcode.startswith(product) for opcode in body), moves)


def launched(call: Callable[[], Any], capability: tuple[int, int]) -> list[Kernel]:
    """The kernels in the plans of a call for a GPU, each with its signature. None is compiled or run."""
    found = {}

    def link(program: Program) -> Callable[[list[Any]], None]:
        for launch, arguments in program.steps:
            launch.kernel.set_signature((launch.plan, *arguments))
            found[launch.kernel] = None
        return lambda slots: None

    plans.clear()
    facts = devices.facts(0)._replace(capability=capability)
    with mock.patch.object(backend, "link", link), mock.patch.object(devices, "facts", return_value=facts):
        call()
    plans.clear()
    return list(found)


def _array(shape: Shape, dtype: Any) -> Any:
    """An uninitialised array whose axis 1 is the fastest: a row-major matrix, or a channels-last image."""
    return cupy.empty((shape[0], *shape[2:], shape[1]), dtype).transpose(0, -1, *range(1, len(shape) - 1))


def matmul(m: int, n: int, k: int, transposed: str = "", dtype: Any = np.float32) -> Any:
    """`transposed` names the factors, of "a" and "b", that are column-major."""
    a = _array((k, m), dtype).T if "a" in transposed else _array((m, k), dtype)
    b = _array((n, k), dtype).T if "b" in transposed else _array((k, n), dtype)
    return kernels.matmul(a, b)


def conv(
    which: str, shape: Shape, filters: int, taps: int, stride: int = 1, groups: int = 1, dtype: Any = np.float32,
    image: Callable[[Shape, Any], Any] = _array,
) -> Any:  # fmt: skip
    """One of the `_PASSES` of a convolution. `image` allocates x and dy."""
    options: Any = {"stride": stride, "padding": taps // 2, "groups": groups}
    x, w = image(shape, dtype), _array((filters, shape[1] // groups, *[taps] * (len(shape) - 2)), dtype)
    if which == "forward":
        return kernels.conv(x, w, **options)
    dy = image((shape[0], filters, *((side - 1 + (taps + 1) % 2) // stride + 1 for side in shape[2:])), dtype)
    return kernels.conv_backward(dy, x, w, needs=(which == "dx", which == "dw", False), **options)


def attention(which: str, features: int, dtype: Any) -> Any:
    """The forward pass, or the backward pass for "dq" or for "dk and dv"."""
    q, logsumexp = cupy.empty((8, 12, 1024, features), dtype), cupy.empty((8, 12, 1024), np.float32)
    if which == "forward":
        return kernels.attention(q, q, q)
    needs = which == "dq", which != "dq", which != "dq", False
    return kernels.attention_backward(q, q, q, q, y=q, logsumexp=logsumexp, needs=needs)


_PASSES = "forward", "dx", "dw"
_DENSE = {
    "3x3, 56 x 56 x 64": ((32, 64, 56, 56), 64, 3),
    "3x3, 14 x 14 x 256": ((64, 256, 14, 14), 256, 3),
    "1x1, 28 x 28 x 512": ((32, 512, 28, 28), 128, 1),
}
_DEPTHWISE = {  # the shape of x, the taps on each axis, and the stride
    "3x3, 56 x 56 x 144": ((32, 144, 56, 56), 3, 1),
    "3x3 / 2, 112 x 112 x 96": ((16, 96, 112, 112), 3, 2),
    "5x5, 28 x 28 x 240": ((32, 240, 28, 28), 5, 1),
    "5x5 / 2, 56 x 56 x 144": ((32, 144, 56, 56), 5, 2),
    "7x7, 28 x 28 x 192": ((32, 192, 28, 28), 7, 1),
    "4 taps, 2048 x 1536": ((8, 1536, 2048), 4, 1),
    "31 taps, 500 x 512": ((32, 512, 500), 31, 1),
}
_PRECISIONS = {"TF32": np.float32, "bfloat16": bfloat16}  # float16 has the same code but for HMMA's suffix
CASES: dict[str, Callable[[], Any]] = {  # a name that ends in TF32 allows it
    **{
        f"matmul {size}{f', {factor}.T' * bool(factor)}, {precision}": functools.partial(
            matmul, *[size] * 3, factor, dtype
        )
        for precision, dtype in _PRECISIONS.items()
        for size, factor in ((4096, ""), (4096, "a"), (4096, "b"), (256, ""))
    },
    **{
        f"conv {name}, {which}, {precision}": functools.partial(conv, which, *sizes, dtype=dtype)
        for precision, dtype in _PRECISIONS.items()
        for name, sizes in _DENSE.items()
        for which in _PASSES
    },
    **{
        f"attention {features}, {which}, bfloat16": functools.partial(attention, which, features, bfloat16)
        for features in (64, 128)
        for which in ("forward", "dq", "dk and dv")
    },
    **{
        f"depthwise {name}, {order}, {which}": functools.partial(
            conv, which, shape, shape[1], taps, stride, shape[1], image=image
        )
        for order, image in (("channels-last", _array), ("channels-first", cupy.empty))
        for name, (shape, taps, stride) in _DEPTHWISE.items()
        for which in _PASSES
    },
}


@functools.cache
def disassembled(kernel: Kernel, capability: tuple[int, int]) -> str:
    """A kernel's machine code, followed by ptxas's report."""
    ptx = kernel.cached(lambda: kernel.compile(capability).encode(), capability).decode()
    return assembling.instructions(ptx, capability) + assembling.assembled(ptx, capability)[1]


def rows(name: str) -> Iterator[str]:
    """A row for each GPU, and for each of a case's kernels that has a loop of products."""
    hotloop.set_allow_tf32(name.endswith("TF32"))
    for capability in assembling.CAPABILITIES:
        for kernel in launched(CASES[name], capability):
            if loop := main_loop(code := disassembled(kernel, capability)):
                each, (registers,) = loop.instructions / loop.products, re.findall(r"[Uu]sed (\d+) registers", code)[:1]
                if loop.product == "HMMA":
                    density, target = f"{each:.2f} for each", f"{MOST_FOR_EACH_HMMA}"
                    holds = each <= MOST_FOR_EACH_HMMA
                else:
                    density, target = f"{math.floor(100 / each)}%", f"{LEAST_FFMA_SHARE:.0%}"
                    holds = 1 / each >= LEAST_FFMA_SHARE
                counts = loop.instructions, f"{loop.products} {loop.product}", density, loop.moves, registers
                cells = name, "sm_{}{}".format(*capability), *counts, f"{target} {'holds' if holds else 'missed'}"
                yield f"| {' | '.join(map(str, cells))} |"


def _untouched(size: int) -> Any:
    """Memory for an array that is never read or written, and so takes none."""
    memory = np.empty(size + 16, np.uint8)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ctypes.data, size, memory, 0), 0)


def main(words: Sequence[str]) -> None:
    emulator.install()
    cupy.cuda.set_allocator(_untouched)
    print("| Case | GPU | Instructions in the loop | Products | Density | Moves | Registers | Target |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    for name in CASES:
        if all(word in name for word in words):
            print("\n".join(rows(name)) or f"| {name} | | no loop of products | | | | | missed |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
