"""Compilation and its disk cache."""

import concurrent.futures
import ctypes
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from launching import launch
from numba import njit
from numba.core.errors import NumbaError
from support import run_python

import hotloop
from hotloop import _cli, kernels
from hotloop.kernels.core import disk_cache
from hotloop.kernels.cpu.jit import compiler, lowering
from hotloop.kernels.cpu.jit.memory import Ptr
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule

pytestmark = pytest.mark.slow
LISTEN = """
    import logging, sys
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("hotloop.compile").setLevel(logging.INFO)
    import numpy as np
    import hotloop
    from hotloop import kernels, layers, optim, training
"""
CONV = "    assert kernels.conv(np.ones((1, 2, 5), 'f4'), np.ones((3, 2, 2), 'f4')).sum() == 48\n"
LEAKY = "    print(kernels.activate(np.array([-100.0]), 'leakyrelu')[0])\n"


@pytest.fixture
def installed(tmp_path):
    """A copy of the package, and the environment in which it is the one imported."""
    shutil.copytree(Path(hotloop.__file__).parent, tmp_path / "hotloop", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "interop", "kernels", "layers", "optim", "training":
        source = Path(__import__(f"hotloop.{name}", fromlist=["_"]).__file__).parent
        shutil.copytree(
            source, tmp_path / "hotloop" / name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
    return tmp_path / "hotloop", {"PYTHONPATH": tmp_path, "HOTLOOP_CACHE_DIR": tmp_path / "cache"}


def test_only_what_is_needed_is_compiled_and_only_once(tmp_path):
    env = {"HOTLOOP_CACHE_DIR": tmp_path}
    assert run_python(LISTEN, env=env).stdout == ""
    assert not list(tmp_path.iterdir())
    first = run_python(LISTEN + CONV, env=env).stdout
    assert "convolve for float32" in first
    assert not any(word in first for word in ("float64", "weight_gradient", "matmul", "relu", "pool"))
    other_shapes = """
    x, w = np.ones((2, 20, 9, 8, 7), "f4")[:, ::-2], np.ones((70, 10, 1, 3, 2), "f4")
    x.flags.writeable = False
    kernels.conv(x, w, np.ones(70, "f4"), stride=2, padding=1, algorithm="direct")
    """
    assert run_python(LISTEN + CONV + other_shapes, env={**env, "NUMBA_NUM_THREADS": 1}).stdout == ""


@pytest.mark.parametrize("zipped", [False, True])
def test_an_edit_to_a_helper_in_another_file_shows(installed, zipped):
    package, env = installed

    def leak():
        if zipped:
            env["PYTHONPATH"] = shutil.make_archive(str(package), "zip", package.parent, "hotloop")
        return run_python(LISTEN + LEAKY, env=env).stdout.splitlines()[-1]

    assert leak() == "-1.0"
    helper = package / "kernels" / "cpu" / "simd" / "vector.py"
    helper.write_text(helper.read_text().replace('"mul": "fmul"', '"mul": "fdiv"'))
    if not zipped:
        helper.with_name(".#vector.py").symlink_to("nowhere")  # an editor's lock
    assert leak() == "-10000.0"


def test_an_edit_to_one_kernel_compiles_only_what_depends_on_it(installed):
    package, env = installed
    program = LISTEN + CONV + LEAKY + "    kernels.max_pool(np.ones((1, 2, 4), 'f4'), 2)\n"

    def compiled_after_editing(*path):
        source = package.joinpath("kernels", "cpu", *path)
        source.write_text(source.read_text() + "# edited\n")
        return re.findall(r"compiling (\w+)", run_python(program, env=env).stdout)

    run_python(program, env=env)
    assert compiled_after_editing("pool.py") == ["pool_forward"]
    assert compiled_after_editing("conv", "direct", "patch.py") == [
        "conv_direct_data_convolve",
        "conv_direct_patch_pack_row",
    ]
    assert compiled_after_editing("recurrent", "forward.py") == []


def test_damaged_and_swapped_entries_are_compiled_again(tmp_path):
    env = {"HOTLOOP_CACHE_DIR": tmp_path}
    expected = run_python(LISTEN + LEAKY, env=env).stdout
    first, second, third, *rest = sorted(tmp_path.iterdir())
    third.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-9] + b"overwrite")
    for path in second, *rest:
        path.write_bytes(b"")
    assert run_python(LISTEN + LEAKY, env=env).stdout == expected
    assert run_python(LISTEN + LEAKY, env=env).stdout == "-1.0\n"


def obey_file_permissions():
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) == 0  # PR_CAPBSET_DROP, CAP_DAC_OVERRIDE: lost at the exec


def test_a_read_only_install_with_no_home_works(installed):
    package, env = installed
    home = package.parent
    folders = [home, *(path for path in home.rglob("*") if path.is_dir())]
    env |= {"HOME": home, "HOTLOOP_CACHE_DIR": None, "NUMBA_CACHE_DIR": None, "XDG_CACHE_HOME": None}
    code = f"    assert hotloop.__file__.startswith({str(home)!r})\n    print(hotloop.get_cache_dir())"
    for folder in folders:
        folder.chmod(0o555)
    try:
        result = run_python(LISTEN + CONV + code, env=env, preexec_fn=obey_file_permissions)
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert result.stdout.endswith(f"{home}/.cache/hotloop\n")
    assert not (home / ".cache").exists()


def test_set_cache_dir(tmp_path):
    run_python(LISTEN + f"    hotloop.set_cache_dir({str(tmp_path / 'new')!r})\n" + LEAKY)
    assert run_python(LISTEN + LEAKY, env={"HOTLOOP_CACHE_DIR": tmp_path / "new"}).stdout == "-1.0\n"  # no compiling
    with pytest.raises(TypeError, match="path must be"):
        hotloop.set_cache_dir(3)


def test_the_entries_that_were_used_least_recently_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 55_000)
    users = [tmp_path / name for name in ("weights.bin", f"model-{'0' * 24}.bin", "hotloop_notes.tmp")]
    stale = [
        tmp_path / f"{name}-{'0' * 24}.{end}" for name, end in [("cuda_a", "bin"), ("hotloop_a", "f" * 32 + ".tmp")]
    ]
    for path in users + stale:
        path.write_bytes(bytes(10_000))
        os.utime(path, (0, 0))
    entries = [disk_cache.entry(f"hotloop_{age}", disk_cache.__name__) for age in range(6)]
    for age in range(5):
        disk_cache.write(entries[age], bytes(10_000))
        os.utime(disk_cache._path(entries[age]), (1 + age, 1 + age))
    assert disk_cache.read(entries[0]) == bytes(10_000)
    disk_cache.write(entries[5], bytes(10_000))
    assert set(tmp_path.iterdir()) == {*users, *(disk_cache._path(entries[age]) for age in (0, 2, 3, 4, 5))}


def test_formulas_with_changing_constants_leave_few_lowered_functions(tmp_path, monkeypatch):
    def scaled(factor):
        return kernels.activate(np.ones(3), lambda x: x * factor).tolist()

    monkeypatch.setattr(disk_cache, "_folder", tmp_path)
    monkeypatch.setattr(lowering, "_MOST_LOWERED", 0)
    kept = []
    for factor in 1.03125, 2.03125, 3.03125:
        assert scaled(factor) == [factor] * 3
        kept.append(lowering.lower.cache_info().currsize)
    assert kept[2] == kept[1] > 0


@njit
def cube(value):
    return value * value * value


def test_a_kernel_can_call_a_plain_njit_helper():
    @Kernel
    def cubes(item: Item, x: Ptr) -> None:
        x[item.number] = cube(x[item.number])

    x = np.arange(4.0)
    launch(cubes, x.dtype, Schedule(4), x)
    assert x.tolist() == [0, 1, 8, 27]


def test_a_kernel_defined_again_runs_its_new_code():
    x = np.zeros(2)
    for value in 1.0, 2.0:

        @Kernel
        def put(item: Item, x: Ptr) -> None:
            x[item.number] = value  # noqa: B023

        launch(put, x.dtype, Schedule(2), x)
        assert x.tolist() == [value] * 2


def test_a_kernel_that_allocates_is_refused():
    @Kernel
    def allocates(item: Item, x: Ptr) -> None:
        x[0] = np.zeros(item.number + 1)[0]

    with pytest.raises((NumbaError, TypeError), match=r"NRT|allocate"):
        launch(allocates, np.dtype(np.float64), Schedule(1), np.ones(1))


def test_several_processes_can_fill_one_cache_at_once(tmp_path):
    env = {"HOTLOOP_CACHE_DIR": tmp_path}
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        printed = list(pool.map(lambda _: run_python(LISTEN + LEAKY, env=env).stdout, range(3)))
    assert [text.splitlines()[-1] for text in printed] == ["-1.0"] * 3
    assert {path.suffix for path in tmp_path.iterdir()} == {".bin"}
    assert run_python(LISTEN + LEAKY, env=env).stdout == "-1.0\n"


def test_a_cache_from_another_cpu_is_not_used(tmp_path):
    env = {"HOTLOOP_CACHE_DIR": tmp_path}
    elsewhere = run_python(LISTEN + LEAKY, env=env | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}).stdout
    assert "compiling" in elsewhere
    assert run_python(LISTEN + LEAKY, env=env).stdout == elsewhere


def test_after_a_warmup_the_usual_work_compiles_nothing():
    kernels.activate(np.ones(3), lambda x: x * x + 0.25)  # which the other processes know nothing of
    assert _cli.main(["warmup", "--dtype", "float32"]) == 0
    again = run_python("from hotloop import _cli; _cli.main(['warmup', '--dtype', 'float32'])").stdout
    assert again.startswith("compiled 0 of")
    code = """
    from hotloop import _datasets, _demo
    _demo.run(_datasets.digits(), 1, 0)
    out = kernels.gru(np.ones((2, 3, 4), "f4"), np.ones((15, 4), "f4"), np.ones((15, 5), "f4"))
    kernels.gru_backward(kernels.huber_loss_backward(out.y, 2 * out.y)[0], out.saved)
    """
    assert "compiling" not in run_python(LISTEN + code).stdout


def test_planners_give_the_same_in_python_as_compiled(monkeypatch):
    rng, met = np.random.default_rng(0), set()

    def both_ways(planner, dtype, plan):
        twin = type(plan).from_buffer_copy(plan)
        result = compiler.Routine.__call__(planner, dtype, plan)
        assert (planner.function(twin), bytes(twin)) == (result, bytes(plan))
        met.add(planner)
        return result

    monkeypatch.setattr(compiler.SizingRoutine, "__call__", both_ways)
    for _ in range(60):
        n, c, k, side = rng.choice([1, 3, 17, 48, 130], 4).tolist()
        groups, taps, stride = (int(rng.choice(choices)) for choices in ([1, c], [1, 3, 5], [1, 2]))
        x, w = (
            np.ones((min(n, 3), c, side % 50, side % 51), "f4"),
            np.ones((k if groups == 1 else c, c // groups, taps, taps), "f4"),
        )
        options = {"stride": stride, "groups": groups, "padding": "same"}
        kernels.conv_backward(kernels.conv(x, w, **options), x, w, **options)
        out = kernels.rnn(np.ones((n, side % 50, c), "f4"), np.ones((k, c), "f4"), np.ones((k, k), "f4"))
        kernels.rnn_backward(out.y, out.saved)
    assert len(met) == 3
