"""Using fewer threads while other processes need the cores. The loads are made up, so nothing here is timed."""

import math
import os
import resource
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support import run_python

import hotloop
from hotloop import layers as L
from hotloop import optim, training
from hotloop.kernels.cpu.runtime import contention, openmp, threads
from hotloop.kernels.cpu.runtime.contention import Load, Policy, Reading

ALONE, RIVAL, RIVAL_WITH_ONE_THREAD = Load(2, 0, 0), Load(2, 1, 1), Load(2, 1, 0)


def limits(wanted, loads):
    policy = Policy()
    return [(policy.update(wanted, load), policy.limit)[1] for load in loads]


def test_the_count_falls_for_a_rival_and_returns_when_it_ends():
    loads = [ALONE, RIVAL, RIVAL, *[RIVAL_WITH_ONE_THREAD] * 3, ALONE]
    assert limits(2, loads) == [None, None, 1, 1, 1, 1, None]


@pytest.mark.parametrize(
    ("wanted", "loads"),
    [
        pytest.param(2, [Load(2, 0, 1.5)], id="our own other pools spin"),
        pytest.param(2, [Load(2, 0.9, 0.02)], id="a job of low priority fills the gaps"),
        pytest.param(2, [Load(2, 0.3, 0.3)], id="light background work"),
        pytest.param(2, [RIVAL, ALONE], id="short bursts"),
        pytest.param(4, [Load(16, 12, 0.5)], id="enough cores are left"),
        pytest.param(16, [RIVAL], id="more threads than cores were asked for"),
    ],
)
def test_the_count_stays(wanted, loads):
    assert set(limits(wanted, loads * 300)) == {None}


def test_more_threads_are_tried_now_and_then():
    policy, counts = Policy(), []
    for _ in range(2000):
        policy.update(2, RIVAL if policy.limit is None else RIVAL_WITH_ONE_THREAD)
        counts.append(policy.limit or 2)
    assert 5 <= counts.count(2) <= 15
    gives_way = limits(2, [RIVAL, RIVAL, *[RIVAL_WITH_ONE_THREAD] * 300])
    assert gives_way[50] == 1
    assert set(gives_way[250:]) == {None}


@pytest.mark.parametrize("cores", [2, 3, 4, 8, 16, 64])
@pytest.mark.parametrize("processes", [2, 3, 5, 7])
def test_several_processes_settle_on_shares_of_the_cores(cores, processes):
    """The model is a scheduler that gives all threads equal time. The processes look at it in a random order."""
    rng, policies, totals = np.random.default_rng(cores), [Policy() for _ in range(processes)], []
    for _ in range(90):
        counts = np.array([policy.limit or cores for policy in policies])
        running = counts * min(cores / counts.sum(), 1)
        for i in np.flatnonzero(rng.random(processes) < 0.9):
            policies[i].update(cores, Load(cores, running.sum() - running[i], counts[i] - running[i]))
        totals.append(counts.sum())
    assert cores - processes < min(totals[30:])
    assert np.mean(totals[30:]) <= max(cores, processes) + 0.4 * processes
    for _ in range(2):
        policies[0].update(cores, Load(cores, 0.05, 0))
    assert policies[0].limit is None


def write_counters(folder, ticks, waited):
    lines = [f"cpu{core} " + " ".join(map(str, row)) for core, row in ticks.items()]
    (folder / "stat").write_text("\n".join(["cpu  9 9 9 9 9 9 9 9 0 0", *lines, "intr 1 2 3", ""]))
    for thread, nanoseconds in waited.items():
        (folder / "self" / "task" / thread).mkdir(parents=True, exist_ok=True)
        (folder / "self" / "task" / thread / "schedstat").write_text(f"777 {nanoseconds} 55\n")


def test_the_load_counts_other_processes_on_our_cores_and_not_stolen_time(tmp_path, monkeypatch):
    def reading(clock, our_time):
        monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: clock, process_time=lambda: our_time))
        return contention.read_counters(frozenset([1, 2]), str(tmp_path))

    second = os.sysconf("SC_CLK_TCK")
    write_counters(tmp_path, dict.fromkeys([0, 1, 2, 10], (7,) * 10), {"5": 10**9})
    before = reading(10, 3)
    # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
    ours = [7 + second * n for n in (2, 1, 1, 0, 0, 0, 0, 4, 0, 0)]
    write_counters(tmp_path, {0: [10**6] * 10, 1: ours, 2: ours, 10: [10**6] * 10}, {"5": 3 * 10**9, "6": 2 * 10**9})
    assert reading(18, 9).load_since(before) == pytest.approx(Load(2, 0.25, 0.5))


@pytest.mark.parametrize("text", [None, "", "cpu0 nonsense\n"])
def test_without_counters_there_is_no_load(text, tmp_path):
    if text is not None:
        (tmp_path / "stat").write_text(text)
    before, after = (contention.read_counters(frozenset([0]), str(tmp_path)) for _ in range(2))
    assert after.load_since(before) == Load(1, 0, 0)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this system has no such counters")
def test_this_systems_counters_are_understood():
    reading = contention.read_counters(frozenset(os.sched_getaffinity(0)))
    assert str(threading.get_native_id()) in reading.waited
    assert reading.others + contention.time.process_time() > 0.1


def test_the_monitor_reads_counters_only_under_preemption_or_a_limit(monkeypatch):
    machine = SimpleNamespace(clock=0.0, preemptions=0, others=0.0, waited=0.0, readings=0, deadline=0)

    def read_counters(cores):
        machine.readings += 1
        return Reading(machine.clock, frozenset([0, 1]), machine.others, {"1": machine.waited})

    def launch_for_a_second(rival):
        for _ in range(100):
            machine.clock += 0.01
            machine.others += 0.01 * rival
            crowded = rival and monitor.allowed(2) == 2
            machine.waited += 0.01 * crowded
            machine.preemptions += crowded
            count = monitor.allowed(2)
        return count, machine.deadline > machine.clock

    monkeypatch.setattr(contention, "_WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: machine.clock))
    monkeypatch.setattr(contention, "read_counters", read_counters)
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_nivcsw=machine.preemptions))
    monkeypatch.setattr(openmp.SpinLimiter, "limit_until", lambda _, deadline: setattr(machine, "deadline", deadline))
    monitor = contention.Monitor()
    assert (launch_for_a_second(rival=False), machine.readings) == ((2, False), 0)
    assert launch_for_a_second(rival=True) == (1, True)
    assert machine.readings <= 10
    assert launch_for_a_second(rival=False) == (2, False)
    assert machine.readings <= 13


def test_the_spin_limiter_holds_one_thread_until_its_deadline():
    if threads.pool().layer != "omp" or not openmp._entry_points:
        pytest.skip("kernels do not run on the process's OpenMP runtime")
    limiter = openmp.SpinLimiter()
    limiter.limit_until(0)
    assert limiter._holder is None
    limiter.limit_until(math.inf)
    holder = limiter._holder
    limiter.limit_until(math.inf)
    assert limiter._holder is holder
    assert holder.is_alive()
    limiter.limit_until(0)
    holder.join(60)
    assert not holder.is_alive()


@pytest.mark.parametrize(("value", "expected"), [(None, "False"), ("true", "False"), ("FALSE", "True")])
def test_omp_dynamic_false_fixes_the_count(value, expected):
    code = "from hotloop.kernels.cpu.runtime import threads; print(threads._monitor is None)"
    assert run_python(code, env={"OMP_DYNAMIC": value}).stdout.strip() == expected


@pytest.mark.parametrize("recurrent", [False, True], ids=["dense", "recurrent"])
def test_training_obeys_a_changing_limit_and_keeps_its_bits(recurrent, monkeypatch):
    def trained(allowed):
        monkeypatch.setattr(threads, "_monitor", SimpleNamespace(allowed=allowed))
        first = L.LastTimeStepLayer(L.LSTM(256)) if recurrent else L.DenseLayer(128, activation="relu")
        net = L.MultiLayerNetwork([first, L.OutputLayer(4)], input_shape=x.shape[1:], seed=0)
        opt = optim.Adam(net.parameters())
        for _ in range(6):
            training.train_on_batch(net, opt, x, np.arange(len(x)) % 4)
        return net.params().tobytes()

    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 20, 64) if recurrent else (64, 784), np.float32)
    hotloop.set_num_threads(3)
    expected = trained(lambda wanted: wanted)
    assert trained(lambda wanted: int(rng.integers(1, wanted + 1))) == expected
    monkeypatch.setattr(threads, "pool", None)  # one thread needs no pool
    assert trained(lambda wanted: 1) == expected
    assert hotloop.get_num_threads() == 3
