"""The benchmark that disassembles finds the main loop, and counts all that is in it."""

import importlib

import pytest
from support import ROOT


@pytest.fixture
def bench(monkeypatch, emulated):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("count_instructions")


def listing(*lines):
    """Labels and instructions, as nvdisasm prints them."""
    return "\n".join(
        line if line.endswith(":") else f"        /*{16 * i:04x}*/         {line} ;" for i, line in enumerate(lines)
    )


FFMA = "FFMA R0, R1, R2, R0"


def test_the_loop_with_the_most_products_of_its_own_is_counted_whole(bench):
    inner = ".L_x_2:", "@!P1 LDG.E.128 R4, [R2.64]", "@P2 BRA `(.L_x_3)", "IMAD.MOV.U32 R1, RZ, RZ, R4", ".L_x_3:"
    inner += "MOV R2, R5", "IMAD R3, R1, R2, RZ", *[FFMA] * 3, "@!P0 BRA `(.L_x_2)"
    small = ".L_x_0:", FFMA, "@P0 BRA `(.L_x_0)"
    code = listing(*[FFMA] * 9, *small, ".L_x_1:", FFMA, *inner, FFMA, "BRA.U UP0, `(.L_x_1)", "EXIT")
    assert bench.main_loop(code) == (9, "FFMA", 3, 2)


def test_a_loop_on_the_tensor_cores_counts_their_instructions(bench):
    code = listing(".L_x_0:", *["HMMA.1688.F32.TF32 R4, R8, R12, R4"] * 2, FFMA, "@P0 BRA `(.L_x_0)")
    assert bench.main_loop(code) == (4, "HMMA", 2, 0)


def test_products_outside_all_loops_do_not_count(bench):
    assert bench.main_loop(listing("@P0 BRA `(.L_x_0)", FFMA, "EXIT", ".L_x_0:", "BRA `(.L_x_0)")) is None


def test_a_call_is_planned_and_disassembled_but_not_run(bench, emulated):
    emulated.events = []
    (kernel,) = bench.launched(lambda: bench.matmul(32, 32, 32), (9, 0))
    loop = bench.main_loop(bench.disassembled(kernel, (9, 0)))
    assert emulated.events == []
    assert loop.product == "FFMA"
    assert 64 <= loop.products < loop.instructions
