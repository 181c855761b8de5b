"""The launcher: phases, other threads, forks, PyTorch's pool, and the floating-point mode."""

import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from launching import launch
from support import run_python

import hotloop
from hotloop import kernels
from hotloop.kernels.core import problems
from hotloop.kernels.cpu.conv import passes as conv_passes
from hotloop.kernels.cpu.jit.memory import Ints, address_of, as_ints
from hotloop.kernels.cpu.runtime import scratch, threads
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule
from hotloop.kernels.ops import conv

LARGE_CONV = """
    import numpy as np
    import hotloop
    from hotloop import kernels
    hotloop.set_num_threads(2)
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4, 32, 40, 40), np.float32), rng.standard_normal((32, 32, 3, 3), np.float32)
    expected = kernels.conv(x, w)
"""


@Kernel
def relay(item: Item, seen: Ints, scratches: Ints, count: int) -> None:
    shared = as_ints(item.shared)
    if item.phase == 0:
        value = item.number
        for _ in range(200_000):  # long enough for every thread to get a turn
            value = (value * 48271 + 1) % 2147483647
        shared[item.number], scratches[item.number], seen[count] = item.number + 1, address_of(item.scratch), value
    else:
        seen[item.number] += shared[count - 1 - item.number]


@pytest.mark.parametrize("count", [1, 3, 16])
def test_each_item_runs_once_after_the_phase_before_it(count, monkeypatch):
    monkeypatch.setattr(threads, "_monitor", None)
    hotloop.set_num_threads(count)
    seen, scratches = np.zeros(201, np.int64), np.zeros(200, np.int64)
    schedule = Schedule(200, 200, scratch_bytes=8, shared_bytes=1600, work=10**9)
    launch(relay, np.dtype(np.float32), schedule, seen, scratches, 200)
    assert seen[:200].tolist() == list(range(200, 0, -1))
    assert min(count, 2) <= len(set(scratches)) <= count
    assert not (scratches % 64).any()


@Kernel
def rotate(item: Item, rows: Ints, count: int) -> None:
    rows[(item.lap + 1) * count + item.number] += rows[item.lap * count + (item.number + 1) % count]


@pytest.mark.parametrize("count", [1, 2, 3, 16])
def test_each_iteration_sees_all_of_the_one_before_it(count):
    hotloop.set_num_threads(count)
    rows = np.zeros((3001, 7), np.int64)
    rows[0] = np.arange(1, 8)
    launch(rotate, np.dtype(np.float32), Schedule(0, 7, iterations=3000, work=10**9), rows, 7)
    np.testing.assert_array_equal(rows, (np.arange(3001)[:, None] + np.arange(7)) % 7 + 1)


def test_small_work_stays_on_the_calling_thread():
    run_python("""
        import numpy as np
        from hotloop import kernels
        from hotloop.kernels.cpu.runtime import threads
        kernels.conv(np.ones((1, 3, 8, 8)), np.ones((4, 3, 3, 3)))
        assert threads._pool is None
    """)


@pytest.mark.parametrize("kind", [problems.FORWARD, problems.BACKWARD_DATA, problems.BACKWARD_WEIGHTS])
@pytest.mark.parametrize(("channels", "side"), [(64, 112), (48, 151), (256, 28), (128, 28)])
def test_one_large_image_gives_dozens_of_items(channels, side, kind):
    x, w = np.empty((1, channels, side, side), np.float32), np.empty((channels, channels, 3, 3), np.float32)
    geometry = conv.convolution_of(x, w, 1, 1, 1, 1, "direct")
    schedule = conv_passes.choose(kind, geometry, x, x, w, False)[1].direct.schedule
    assert (schedule.first if kind == problems.BACKWARD_WEIGHTS else schedule.second) >= 24


@pytest.mark.parametrize("layer", ["omp", "tbb", "workqueue"])
def test_python_threads_can_convolve_at_once(layer):
    code = """
    import concurrent.futures, numba
    def work(scale):
        return all(np.array_equal(kernels.conv(x * scale, w), expected * scale) for _ in range(20))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 2, 4, 8]))
    print(numba.threading_layer())
    """
    env = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": 2, "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}  # pip's TBB
    result = run_python(LARGE_CONV + code, env=env, check=False)
    if "No threading layer could be loaded" in result.stderr:
        pytest.skip(f"Numba has no {layer} here")
    assert (result.returncode, result.stdout) == (0, layer + "\n"), result.stderr


def test_a_forked_child_gets_the_same_answer():
    code = """
    import os
    if (child := os.fork()) == 0:
        os._exit(0 if np.array_equal(kernels.conv(x, w), expected) and hotloop.get_num_threads() == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert hotloop.get_num_threads() == 2
    """
    run_python(LARGE_CONV + code)


def test_a_fork_during_another_threads_compile_does_not_hang(tmp_path):
    code = """
        import logging, os, signal, threading
        import numpy as np
        from hotloop import kernels
        compiling, log = threading.Event(), logging.getLogger("hotloop.compile")
        log.setLevel(logging.INFO)
        log.addFilter(lambda record: compiling.set())
        threading.Thread(target=kernels.activate, args=(np.ones(3), "tanh")).start()
        compiling.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(kernels.activate(-np.ones(3), "relu").any()))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code, env={"HOTLOOP_CACHE_DIR": tmp_path})


def test_a_child_forked_before_the_import_does_not_hang():
    run_python(f"""
        import os, signal, textwrap, torch
        torch.set_num_threads(2)
        torch.ones(10**6).exp()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            exec(textwrap.dedent({LARGE_CONV!r}))
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("first", ["torch", "hotloop"])
def test_other_libraries_settings_are_left_alone(first):
    before = f"\n    import {first}, multiprocessing, torch\n    torch.set_num_threads(1)\n    torch.ones(10**6).exp()"
    after = "    assert torch.get_num_threads() == 1\n    multiprocessing.set_start_method('spawn')"
    run_python(before + LARGE_CONV + after, env={"NUMBA_NUM_THREADS": 2})


def test_subnormals_are_flushed_for_the_call_only():
    x = np.full(1_000_000, 1e-40, np.float32)
    assert not kernels.activate(x, "tanh").any()
    assert (x * np.float32(0.5)).all()


def test_the_default_count_follows_affinity():
    code = """
        import os
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import hotloop
        print(hotloop.get_num_threads())
    """
    assert run_python(code, env={"NUMBA_NUM_THREADS": None}).stdout == "1\n"


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (
            "3:memory:/\n2:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_the_default_count_follows_the_cgroup_quota(membership, files, cpus, tmp_path, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads._cgroup_cpus(tmp_path, tmp_path / "membership") == cpus
    monkeypatch.setattr(threads, "_cgroup_cpus", lambda: cpus)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads._default_count() == min(np.ceil(cpus), 64)


@pytest.mark.parametrize(
    ("text", "numbas", "quota", "expected"),
    [
        *[(text, 16, 12, 4) for text in ("4", " 4 ", "+4", "4,2", "4, 8,1")],
        *[(text, 16, 12, 12) for text in ("", " ", "0", "-2", "2.5", "many", ",2", "9" * 5000)],
        ("8", 3, 12, 3),
        ("8", 16, 5, 5),
    ],
    ids=lambda value: str(value)[:8],
)
def test_the_default_count_is_the_least_of_its_limits(text, numbas, quota, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", numbas)
    monkeypatch.setattr(threads, "_cgroup_cpus", lambda: quota)
    assert threads._default_count() == expected


def test_set_num_threads_overrides_omp_num_threads():
    code = """
        import os, numpy as np, hotloop
        x, before = np.ones(10**6, "f"), len(os.listdir("/proc/self/task"))
        for count in hotloop.get_num_threads(), 3:
            hotloop.set_num_threads(count)
            hotloop.kernels.activate(x, "relu")
            print(count, len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code, env={"OMP_NUM_THREADS": 1, "OMP_DYNAMIC": "false"}).stdout == "1 0\n3 2\n"


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (10**6, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_thread_counts_are_refused(value, error):
    with pytest.raises(error, match="n must be"):
        hotloop.set_num_threads(value)


def test_scratch_is_reused_and_private_to_a_thread():
    mine, others = scratch.borrow(1000), []
    thread = threading.Thread(target=lambda: others.append(scratch.borrow(1000)))
    thread.start()
    thread.join()
    assert scratch.borrow(10) is mine
    assert not np.shares_memory(mine, others[0])


def test_a_large_window_needs_no_unfolded_buffer(monkeypatch):
    x, w = np.ones((1, 32, 81, 980), np.float32), np.ones((1, 32, 21, 11), np.float32)
    kernels.conv(x[..., :30], w)
    hotloop.set_num_threads(2)
    monkeypatch.setattr(scratch, "arena", scratch._Arena())
    tracemalloc.start()
    y = kernels.conv(x, w, stride=(2, 1), padding=(10, 5))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y.shape, set(y[0, 0, 5:-5, 5:-5].flat)) == ((1, 1, 41, 980), {7392})
    assert peak < 4 << 20


@pytest.mark.parametrize(("at_end", "start", "count"), [(True, 0, 18), (False, -1, 17)])
def test_the_guard_pages_catch_one_stray_element(at_end, start, count):
    code = f"""
        import numpy as np
        from support import guarded_bytes
        from hotloop.kernels.ops import copying
        x, out = guarded_bytes(4 * 17, {at_end}).view(np.float32), np.empty(32, np.float32)
        copying.combine(x, 1, None, 0, out[:17])
        print("inside", flush=True)
        moved = np.lib.stride_tricks.as_strided(x, (2,), ({4 * start},))[1:]
        copying.combine(moved, 1, None, 0, out[:{count}])
    """
    result = run_python(code, check=False)
    assert result.stdout == "inside\n"
    assert -result.returncode in (signal.SIGSEGV, signal.SIGBUS)
