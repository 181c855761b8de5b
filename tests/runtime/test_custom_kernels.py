"""A user's kernel: what `launch` takes, the disk cache, and the refusals. docs/primitives.md has the plain uses."""

import copy
import logging
import math
import pickle
import re
import textwrap
import types

import ml_dtypes
import numpy as np
import pytest
from numba import njit
from support import run_python

from hotloop.kernels import primitives as p
from hotloop.kernels.core import disk_cache
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.custom import compiling
from hotloop.kernels.ops.dispatch import planned
from hotloop.kernels.primitives import Bools, Bytes, Int8s, Int32s, Ints, Item, Ptr, Read


@p.kernel
def scale(item: Item, x: Read[Ptr], bias: Read[Ptr] | None, y: Ptr, factor: float, shift: int) -> None:
    i = item.number
    y[i] = x[i] * factor + shift
    if bias is not None:
        y[i] += bias[i]


def test_numbers_items_and_shapes_change_without_a_new_plan():
    x, y = np.arange(40, dtype=np.float32), np.zeros(40, np.float32)
    scale.launch(2, x, None, y, 1.0, 0)
    count = len(plans._values)
    for items in 3, 17, 40:
        scale.launch(items, x[:items], None, y, items / 2, items)
        assert y.tolist() == [i * items / 2 + items if i < items else 0 for i in range(40)]
    assert len(plans._values) == count


def test_a_kernel_is_copied_and_pickled_as_a_function_is():
    assert copy.copy(scale) is copy.deepcopy([scale])[0] is pickle.loads(pickle.dumps(scale)) is scale


def test_launches_are_steps_of_a_larger_plan():
    calls = []

    @planned("items", "factor")
    def twice(items, x, y, factor):
        calls.append(items)
        scale.launch(items, x[::-1], None, between := x.copy(), factor, 0)
        scale.launch(items, between, x, y, factor, 1)

    x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    for items, factor, expected in (-1, 2.0, [0] * 4), (2, 2.0, [13, 10, 0, 0]), (4, 1.0, [4] * 4):
        twice(items, x, y, factor)
        assert y.tolist() == expected
    assert len(calls) == 1


def test_tensors_and_jax_arrays_are_taken_and_a_jax_array_is_never_written():
    import jax.numpy as jnp
    import torch

    x, y = jnp.arange(4.0), torch.zeros(4)
    scale.launch(4, x, torch.arange(8.0)[::2], y, 2, 0)
    assert y.tolist() == [0, 4, 8, 12]
    with pytest.raises(ValueError, match=r"y must be writeable.*annotate it `Read\[Ptr\]`"):
        scale.launch(4, y, None, x, 2, 0)
    scale.launch(4, x.astype(jnp.bfloat16), None, half := torch.zeros(4, dtype=torch.float16), 0.5, 1)
    assert half.tolist() == [1, 1.5, 2, 2.5]


def test_float64_mixes_with_no_other_dtype_and_none_must_be_declared():
    single, double, half = (np.zeros(2, dtype) for dtype in (np.float32, np.float64, ml_dtypes.bfloat16))
    for x, y, message in [
        (single, double, "y must be float32, bfloat16 or float16 like the other arrays, got float64"),
        (double, half, "y must be float64 like the other arrays, got bfloat16"),
        (None, single, r"x must be an array, since its annotation has no `\| None`"),
    ]:
        with pytest.raises(TypeError, match=message):
            scale.launch(2, x, None, y, 1.0, 0)


def test_every_kind_of_pointer_is_read_at_any_strides_and_written():
    @p.kernel
    def each(
        item: Item, a: Read[Ints], b: Read[Int32s], c: Read[Int8s], d: Read[Bytes], e: Read[Bools],
        a2: Ints, b2: Int32s, c2: Int8s, d2: Bytes, e2: Bools,
    ) -> None:  # fmt: skip
        i = item.number
        a2[i], b2[i], c2[i], d2[i], e2[i] = a[i], b[i], c[i], d[i], not e[i]

    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (19, 35))
    bits[0, :2] = 0x7FF00000_7F800001, 1  # as reals, these are signalling NaNs and subnormals
    given = [*(bits.astype(dtype) for dtype in (np.int64, np.int32, np.int8, np.uint8)), bits > 0]
    for view in np.transpose, lambda array: array[::-2, ::3]:
        arrays = [view(array) for array in given]
        results = [np.zeros(array.shape, array.dtype) for array in arrays]
        each.launch(arrays[0].size, *arrays, *results)
        assert all(map(np.array_equal, results, [*arrays[:-1], ~arrays[-1]]))
    with pytest.raises(TypeError, match="b must be int32, got int64"):
        each.launch(1, arrays[0], arrays[0], *arrays[2:], *results)


def test_the_functions_of_math_and_numpy_take_scalars():
    from math import tanh

    @p.kernel
    def functions(item: Item, x: Read[Ptr], y: Ptr, n: int) -> None:
        y[0], y[1], y[2], y[3] = math.sqrt(x[0]), np.exp(x[0]), math.log(n), tanh(x[0])
        y[4], y[5], y[6] = math.erf(x[0]), np.sin(x[0]), math.pow(x[0], 1.5)
        y[7], y[8], y[9], y[10] = math.log2(n + 5), np.arctan(x[0]), math.tan(x[0]), math.ceil(-2 * (x + n - 3)[0])

    functions.launch(1, np.array([0.7]), y := np.zeros(11), 3)
    expected = math.sqrt(0.7), math.exp(0.7), math.log(3), tanh(0.7), math.erf(0.7), math.sin(0.7), 0.7**1.5
    np.testing.assert_allclose(y, [*expected, 3, math.atan(0.7), math.tan(0.7), -1], rtol=1e-14)


# The disk cache.

PROGRAM = """
@njit
def inner(value, offset=OFFSET):
    return value * FACTOR + offset

@p.inline
def helper(value):
    return inner(value) + TABLE[1] + settings.shift + SIZES[0]

def make(cell):
    @p.kernel
    def cached(item: p.Item, x: p.Ptr) -> None:
        x[0] = helper(x[0]) + cell + LITERAL
    return cached
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch, caplog):
    """Tells whether launching a kernel compiles it, as if in a new process, and what that makes of the number 1."""
    scale.launch(1, np.ones(1), None, np.ones(1), 1.0, 0)  # the runner comes from the usual folder
    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    caplog.set_level(logging.INFO, "hotloop.compile")

    def launch(kernel):
        monkeypatch.setattr(compiling, "_LOADED", {})
        caplog.clear()
        kernel.launch(1, x := np.ones(1))
        return bool(caplog.records), x[0]

    return launch


def defined(literal=0, **changes):
    names = {"p": p, "njit": njit, "settings": types.ModuleType("settings")}
    names |= {"OFFSET": 0, "FACTOR": 1, "TABLE": np.zeros(2), "SIZES": (0, 0)} | changes
    names["settings"].shift = 0
    exec(PROGRAM.replace("LITERAL", str(literal)), names)
    return names


def test_a_kernel_is_compiled_again_if_and_only_if_something_that_it_reads_has_changed(compiles):
    assert compiles(defined()["make"](0)) == (True, 1)
    assert compiles(defined(UNUSED=5)["make"](0)) == (False, 1)
    assert compiles(defined()["make"](2)) == (True, 3)
    for change in {"literal": 2}, {"OFFSET": 2}, {"SIZES": (2, 0)}:
        assert compiles(defined(**change)["make"](0)) == (True, 3)
    names = defined()
    assert names["inner"](1.0) == 1  # Numba's own code for the helper keeps the old factor
    names["FACTOR"] = 2
    assert compiles(names["make"](0)) == (True, 2)
    names["TABLE"][1] = 2
    assert compiles(names["make"](0)) == (True, 4)
    names["settings"].shift = 2
    assert compiles(names["make"](0)) == (True, 6)


def test_a_kernel_that_reads_something_without_a_fingerprint_is_not_stored(compiles, tmp_path):
    assert compiles(defined(TABLE=np.arange(4.0)[::2])["make"](0)) == (True, 3)  # Numba keeps this array's address
    assert not list(tmp_path.iterdir())


def test_another_process_loads_a_kernel_from_the_disk():
    code = """
        import logging, sys
        import numpy as np
        from hotloop.kernels import primitives as p
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        @p.kernel
        def root(item: p.Item, x: p.Ptr) -> None:
            p.store_first(x, p.sqrt(p.load_first(x, 1)), 1)
        root.launch(1, x := np.full(1, 9.0))
        print(x[0])
    """
    exec(textwrap.dedent(code).replace("logging.basicConfig", "dict"), {})
    assert run_python(code).stdout == "3.0\n"


# Refusals.

HEAD = """
import math
import numpy as np
from numba import njit
from hotloop import kernels
from hotloop.kernels import primitives as p
TABLE = np.ones(4)
WEIGHTS = [1, 2]
def plain(value):
    return value
@p.inline
def clear(x):
    x[0] = 0  # in clear
@p.inline
def wrong(x):
    return p.load(x) + x  # in wrong
@p.inline
def again(n):
    return again(n - 1)  # in again
@njit
def checked(n):
    assert n  # in checked
@njit
def misspelt(n):
    return n.sise  # in misspelt
@njit
def normalised(n):
    return kernels.softmax(TABLE)[n]  # in normalised
@njit
def gamma(value):
    return math.gamma(value)
@p.kernel
def refused(item: p.Item, x: p.Read[p.Ptr], y: p.Ptr, n: int) -> None:
    y[1] = x[1]
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y[0] = math.gamma(x[0])", "cannot call a library.*gamma"),
        ("y[0] = gamma(x[0])", "cannot call a library.*gamma"),
        ("kernels.matmul(x, x, out=y)", "cannot call `kernels.matmul`.*`multiply`"),
        ("y[0] = normalised(n)  # see normalised", "cannot call `kernels.softmax`"),
        ("refused.launch(1, x, y, n)", "cannot call `refused`.*@inline"),
        ("y[0] = np.zeros(n)[0]", "cannot allocate.*scratch"),
        ("y[0] = [n, n][n]", "cannot allocate"),
        ("print(n)", r"cannot print.*@kernel\(debug=True\)"),
        ("raise ValueError", "cannot raise"),
        ("checked(n)  # see checked", "cannot raise"),
        ("y[0] = plain(n)", "cannot call `plain`.*@inline"),
        ("y[0] = WEIGHTS[0]", "cannot read `WEIGHTS`, a list.*tuple"),
        ("y[0] = p.unknown(n)", "`p.unknown` is not defined"),
        ("y[0] = (lambda: n)()", "cannot hold a function.*@inline"),
        ("again(n)  # see again", "cannot call itself"),
        ("clear(x=y)", "`clear` takes no keyword arguments, got `x=`.*by position"),
        ("p.zero_tile(y, n, 1)", "constant"),
        ("p.store(y)", "`store` cannot take"),
        ("p.load(n)", r"`load` cannot take \(int64\)"),
        ("wrong(x)  # see wrong", r"`\+` cannot take \(Vec\(float32, \d+\), Ptr\(float32\)\)"),
        ("y[0] = p.load(x)", r"Use `store\("),
        ("y[0] = x[0, 1]", "one integer"),
        ("y[0] = 1 if p.load(x) > 0 else 0", r"Use `where\("),
        ("for _ in range(n): n += p.load(x)", "`n` must keep one type.*splat"),
        ("y[0] = x.shape[0]", "no `shape`.*pass its sizes"),
        ("p.store(y, max(p.load(x), 0))", "`max` cannot take.*maximum"),
        ("misspelt(n)  # see misspelt", "Unknown attribute 'sise'"),
        ("return n", "returns nothing"),
        ("x[n] = 1", "may write to `x`"),
        ("p.store_first((y if n else x) + n, p.load(y), n)", "may write to `x`"),
        ("clear(x + n)  # see clear", "may write to `x`"),
    ],
)
def test_a_refusal_is_short_and_names_the_line_and_the_remedy(line, message, tmp_path):
    (path := tmp_path / "mine.py").write_text(source := f"{HEAD}    {line}\n    y[2] = x[2]\n")
    exec(compile(source, str(path), "exec"), names := {})
    with pytest.raises(TypeError) as raised:
        names["refused"].launch(1, np.zeros(64, np.float32), np.zeros(64, np.float32), 1)
    helper = re.search(r"# see (\w+)", line)
    number, text = next(
        (number, text.strip())
        for number, text in enumerate(source.splitlines(), 1)
        if text.endswith(f"# in {helper[1]}" if helper else line)
    )
    first, second = str(raised.value).splitlines()
    assert re.match(f"{re.escape(str(path))}:{number}: .*{message}", first)
    assert len(first) < len(str(path)) + 250
    assert second.strip() == text


def test_a_refused_kernel_runs_once_its_helper_is_mended():
    source = "@p.kernel\ndef late(item: p.Item, x: p.Ptr) -> None:\n    x[0] = helper(x[0])"
    exec(source, names := {"p": p})
    for helper, message in (None, "`helper` is not defined"), (lambda value: value, "cannot call `helper`"):
        names |= {"helper": helper} if helper else {}
        with pytest.raises(TypeError, match=message):
            names["late"].launch(1, np.ones(1))
    names["helper"] = p.inline(lambda value: value + 1)
    names["late"].launch(1, x := np.ones(1))
    assert x[0] == 2
