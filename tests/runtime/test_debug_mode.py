"""The debug mode of a user's kernel: what it catches, what its errors say, and that it changes no result."""

import inspect
import math
import re
from pathlib import Path

import numba
import numpy as np
import pytest

from hotloop.kernels import primitives as p
from hotloop.kernels.primitives import Bools, Bytes, Int8s, Int32s, Ints, Item, Ptr, Read, kernel

LANES, LENGTH, MARGIN = p.VECTOR_BYTES // 4, 100, 64


def inner(dtype, length=LENGTH):
    """A slice of ones in the middle of a buffer of sevens."""
    array = np.full(length + 2 * MARGIN, 7).astype(dtype)[MARGIN:-MARGIN]
    array[:] = 1
    return array


def is_untouched_around(array):
    seven = np.array(7).astype(array.dtype)
    return (array.base[:MARGIN] == seven).all() and (array.base[-MARGIN:] == seven).all()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    [number] = [number for number, line in enumerate(lines, first) if text in line]
    return f"{__file__}:{number}: "


def real_access(item: Item, x: Ptr, y: Ptr, table: Ints, case: int, at: int) -> None:
    tile = p.zero_tile(y, 2, 1)
    if case == 0:
        x[at]
    elif case == 1:
        x[at] = 2
    elif case == 2:
        p.store(y, p.load(x + at))
    elif case == 3:
        p.store(x + at, p.splat(x, 2))
    elif case == 4:
        p.store(y, p.load_first(x + at, 3))
    elif case == 5:
        p.store_first(x + at, p.splat(x, 2), 3)
    elif case == 6:
        p.add_rows(tile, p.spaced_rows(tile, x + at, 10), 2)
    elif case == 7:
        p.store_rows(tile, p.spaced_rows(tile, x + at, 10), 2)
    elif case == 8:
        p.rank1(tile, p.spaced_rows(tile, x, 10), at, y)
    elif case == 9:
        p.rank1(tile, p.spaced_rows(tile, y, 1), 0, x + at)
    elif case == 10:
        p.store(y, p.gather(x + at, table, 2))
    else:
        p.prefetch(x + at)
        p.store_first(x + at, p.load_first(x + at, 0), -1)


checked_real_access = kernel(real_access, debug=True)
# For each case, what it does and how many elements it spans.
REAL_CASES = [("reads", 1), ("writes", 1), ("reads", LANES), ("writes", LANES), ("reads", 3), ("writes", 3)]
REAL_CASES += [("reads", 12), ("writes", 12), ("reads", 11), ("reads", LANES), ("reads", 6)]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("case", range(len(REAL_CASES)))
def test_each_access_to_reals_is_caught_at_both_ends(case, dtype):
    x, y, table, (verb, span) = inner(dtype), inner(np.float32), np.array([0, 5]), REAL_CASES[case]
    for at in 0, LENGTH - span:
        checked_real_access.launch(1, x, y, table, case, at)
    for at, index in (-1, -1), (LENGTH - span + 1, LENGTH):
        with pytest.raises(IndexError, match=re.escape(f"{verb} x[{index}], but x has length {LENGTH}")):
            checked_real_access.launch(1, x, y, table, case, at)
    assert is_untouched_around(x)


def test_prefetches_and_inactive_lanes_are_exempt_and_a_wild_index_is_caught():
    x, y, table = inner(np.float32), inner(np.float32), np.array([0, 5])
    checked_real_access.launch(1, x, y, table, 11, 10**6)
    with pytest.raises(IndexError, match=r"writes x\[-1000000000000\]"):
        checked_real_access.launch(1, x, y, table, 1, -(10**12))
    for at in 1 << 52, 1 << 60, -(1 << 60):
        with pytest.raises(IndexError, match="writes far outside all arrays"):
            checked_real_access.launch(1, x, y, table, 1, at)
    with pytest.raises(IndexError, match=r"reads table\[1\], but table has length 1"):
        checked_real_access.launch(1, x, y, table[:1], 10, 0)


def test_an_overrun_into_another_argument_is_caught_and_not_made():
    whole = np.zeros(2 * LENGTH, np.float32)
    with pytest.raises(IndexError, match=rf"writes x\[{LENGTH}\]"):
        checked_real_access.launch(1, whole[:LENGTH], whole[LENGTH:], np.array([0]), 3, LENGTH - 1)
    assert not whole.any()


@kernel(debug=True)
def other_access(item: Item, a: Ints, b: Int32s, c: Int8s, d: Bytes, e: Bools | None, case: int, at: int) -> None:
    if case == 0:
        a[at] = 2
    elif case == 1:
        p.load_as(item.scratch, b + at, 1)
    elif case == 2:
        c[at] += 1
    elif case == 3:
        p.load_mask(item.scratch, d + at, 1)
    elif case == 4:
        p.store_mask(e + at, p.splat(item.scratch, 0) > 1, 1)
    elif case == 5:
        item.scratch[at] = 2
    elif case == 6:
        item.shared[at] = 2
    else:
        a[0], a[1] = e is None, e is not None


def others():
    return [inner(dtype) for dtype in (np.int64, np.int32, np.int8, np.uint8, np.bool_)]


@pytest.mark.parametrize(("case", "name"), [*enumerate([*"abcde", "item.scratch", "item.shared"])])
def test_each_kind_of_pointer_is_caught_at_both_ends(case, name):
    arrays, room = others(), {"scratch": LENGTH, "shared": LENGTH}
    for at in 0, LENGTH - 1:
        other_access.launch(1, *arrays, case, at, **room)
    for at in -1, LENGTH:
        with pytest.raises(IndexError, match=re.escape(f" {name}[{at}], but {name} has length {LENGTH}")):
            other_access.launch(1, *arrays, case, at, **room)
    assert all(map(is_untouched_around, arrays))


def test_none_is_none_and_an_access_through_it_is_named():
    *arrays, flags = others()
    for given in None, flags:
        other_access.launch(1, *arrays, given, 7, 0)
        assert arrays[0][:2].tolist() == [given is None, given is not None]
    with pytest.raises(IndexError, match=r"writes e\[3\], but e is None"):
        other_access.launch(1, *arrays, None, 4, 3)


WEIGHTS = np.ones(2)


@p.inline
def element(row, j):
    return row[j]


@numba.njit
def row_total(row, n, start=0.0):
    total = start
    for j in range(n):
        total += element(row, j) * WEIGHTS[j % 2]
    return total


def totals(item: Item, x: Read[Ptr], y: Ptr, n: int) -> None:
    if item.phase == 1:
        y[item.number] = row_total(x + item.number * n, n, start=0.5)


def test_an_error_names_the_lines_of_all_helpers_and_ends_the_launch():
    x, y = np.ones(11, np.float32), np.zeros(4, np.float32)
    with pytest.raises(IndexError) as caught:
        kernel(totals, debug=True).launch((1, 4), x, y, 4)
    assert str(caught.value).splitlines() == [
        line_of(element, "return") + "item 2 of phase 1 reads x[11], but x has length 11",
        "    return row[j]",
        line_of(row_total.py_func, "+=") + "called from here",
        "    total += element(row, j) * WEIGHTS[j % 2]",
        line_of(totals, "row_total") + "called from here",
        "    y[item.number] = row_total(x + item.number * n, n, start=0.5)",
    ]
    assert y.tolist() == [4.5, 4.5, 0, 0]


def test_a_search_that_would_not_end_is_stopped_and_so_is_a_store_through_read():
    @kernel(debug=True)
    def search(item: Item, x: Read[Ptr], wanted: float) -> None:
        i = 0
        while x[i] != wanted:
            i += 1
        x[i] = 0

    x = np.arange(5.0)
    with pytest.raises(IndexError, match=r"reads x\[5\]"):
        search.launch(1, x, -1)
    with pytest.raises(TypeError, match=r"annotated `Read`.*\n    x\[i\] = 0"):
        search.launch(1, x, 3)
    assert x[3] == 3


def product(item: Item, a: Ptr, b: Ptr, packed: Ptr, c: Ptr, m: int, n: int, k: int, shift: int) -> None:
    p.pack_panels(b, n, 1, k, n, packed)
    p.multiply(a + shift, k, m, packed, k, c, n, n)


def test_the_micro_kernel_is_checked_and_gives_the_same_bits():
    m, n, k, rng = 13, 19, 11, np.random.default_rng(0)
    sizes = {"a": m * k, "b": k * n, "packed": p.packed_size(k, n), "c": m * n}
    arrays = {name: rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    checked, expected = kernel(product, debug=True), np.empty(m * n, np.float32)
    kernel(product).launch(1, *(arrays | {"c": expected}).values(), m, n, k, 0)
    checked.launch(1, *arrays.values(), m, n, k, 0)
    assert arrays["c"].tobytes() == expected.tobytes()
    for name, size in (sizes | {"packed": k * n}).items():
        with pytest.raises(IndexError, match=rf" {name}\[\d+\], but {name} has length {size - 1}\n    p\.(mul|pack)"):
            checked.launch(1, *(arrays | {name: arrays[name][: size - 1]}).values(), m, n, k, 0)
    with pytest.raises(IndexError, match=r"reads a\[-1\]"):
        checked.launch(1, *arrays.values(), m, n, k, -1)


@numba.njit
def say(word):
    print(word, "é→")


def test_print_writes_to_stdout_in_the_order_of_the_items(capsys):
    @kernel(debug=True)
    def talk(item: Item, x: Ptr) -> None:
        if item.phase == 0:
            print("item", item.number, x[item.number], item.number > 0, item.scratch[0], item.shared[0])
            item.scratch[0] = item.shared[0] = 0.5
        else:
            print(p.load(x), p.load(x) > 1)
            print(p.zero_tile(x, 2, 1))
            print()
            say("even" if item.number % 2 == 0 else "odd")

    x = np.arange(LANES, dtype=np.float32) + np.float32(0.1)
    talk.launch((3, 1), x, scratch=1, shared=1)
    items = "item 0 0.1 False nan nan\nitem 1 1.1 True nan 0.5\nitem 2 2.1 True nan 0.5\n"
    assert capsys.readouterr().out == f"{items}{x} {x > 1}\n{np.zeros((2, LANES))}\n\neven é→\n"


def test_what_cannot_be_printed_is_refused():
    @kernel(debug=True)
    def talk(item: Item, x: Ptr) -> None:
        print(x)

    with pytest.raises(TypeError, match=r"`print` cannot take .* a string, a number.*\n    print\(x\)"):
        talk.launch(1, np.zeros(1))

    @kernel(debug=True)
    def format_it(item: Item, x: Ptr) -> None:
        print(f"item {item.number}")

    with pytest.raises(TypeError, match="cannot format a string"):
        format_it.launch(1, np.zeros(1))


def test_the_variable_turns_it_on_and_the_tutorials_kernels_give_the_same_bits(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:4]
    source = "\n".join(blocks).replace("601, 500, 400", "29, 37, 11").replace("def race(", "def unused(")
    results = []

    def race(name, function, items, **room):
        results.append(c := np.empty((29, 37), np.float32))
        function.launch(items, names["a"], names["b"], c, 29, 37, 11, **room)

    for setting in "01":
        monkeypatch.setenv("HOTLOOP_DEBUG", setting)
        exec(source, names := {"race": race, "print": len, "__name__": "tutorial"})
    assert len(results) == 8
    assert np.array(results[:4]).tobytes() == np.array(results[4:]).tobytes()
    with pytest.raises(IndexError, match=r"item\.scratch has length 0, which `scratch=` of `launch` sets"):
        race("tiles", names["tiles"], 1)
    monkeypatch.setenv("HOTLOOP_DEBUG", "yes")
    with pytest.raises(ValueError, match="HOTLOOP_DEBUG must be 0 or 1"):
        kernel(totals)


def test_functions_give_the_same_bits():
    def functions(item: Item, x: Ptr, y: Ptr) -> None:
        i = item.number
        y[i] = p.lane_sum(p.sin(p.load_first(x + i, 2) * 1e20)) + x[i] ** x[i + 1] + math.tan(x[i])

    x, results = np.random.default_rng(0).random(51), np.empty((2, 50))
    for debug, y in zip((False, True), results, strict=True):
        kernel(functions, debug=debug).launch(50, x, y)
    assert results[0].tobytes() == results[1].tobytes()


def test_a_launch_from_njit_code_is_checked():
    @numba.njit
    def caller(x, table, at):
        checked_real_access.launch(1, x, x, table, 1, at)

    x = np.zeros(4, np.float32)
    caller(x, np.zeros(1, np.int64), 3)
    assert x[3] == 2
    with pytest.raises(IndexError, match=r"writes x\[4\]"):
        caller(x, np.zeros(1, np.int64), 4)
