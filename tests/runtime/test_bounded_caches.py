"""What is kept from call to call has a limit in bytes."""

import concurrent.futures
import gc
import tracemalloc

import numpy as np
import pytest
import torch

from hotloop import kernels, optim
from hotloop.interop import torch as bridge
from hotloop.kernels.core import recycling
from hotloop.kernels.core.bounded import BoundedCache
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.jit.compiler import ROUTINES

MIB = 1 << 20


def bytes_kept_by(work):
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_the_oldest_entries_make_room():
    cache = BoundedCache(10 * MIB)
    for key, size in zip("abcabd", [3, 3, 3, 1, 11, 6], strict=True):
        cache.store(key, size, size * MIB)
    assert [cache.get(key) for key in "abcd"] == [1, None, None, 6]
    cache.clear()
    assert [cache.get(key) for key in "ad"] == [None, None]


def test_entries_without_bytes_of_their_own_are_bounded_too_from_any_thread():
    cache = BoundedCache(MIB)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: [cache.store(key, True) for key in range(first, 20_000, 4)], range(4)))
    assert 100 < sum(cache.get(key, False) for key in range(20_000)) <= 512
    assert cache.nbytes <= MIB


def test_a_pointwise_convolution_keeps_nothing_of_its_images_size():
    def train(sizes):
        for size in sizes:
            for _ in range(4):
                head(torch.ones(2, 16, 256, size)).sum().backward()

    head = bridge.accelerate(torch.nn.Conv2d(16, 8, 1))
    train([270])
    assert bytes_kept_by(lambda: train(range(256, 264))) < 8 * 64 << 10  # one plane of an image has 256 KiB


@pytest.mark.parametrize("through_pytorch", [False, True])
def test_the_tables_of_plans_count_against_the_limit(through_pytorch, monkeypatch):
    """A batch of products has a table with 24 bytes for each."""

    def multiply(batches):
        for batch in batches:
            for _ in range(3):
                if through_pytorch:
                    bridge.conv(torch.ones(batch, 2, 32), torch.ones(2, 2, 1))
                else:
                    kernels.matmul(np.ones((batch, 1, 2), "f"), np.ones((batch, 2, 2), "f"))

    multiply([5100])
    monkeypatch.setattr(plans, "most_bytes", MIB)
    assert MIB // 2 < bytes_kept_by(lambda: multiply(range(5000, 5040))) < 1.25 * MIB


def bytes_after_round(pool, sizes):
    with pool.active():
        held = [pool.take(size) for size in sizes]
        assert len({id(buffer) for buffer in held}) == len(sizes)
    return sum(map(len, pool._buffers))


def test_a_pool_keeps_no_more_than_its_limit():
    assert bytes_after_round(recycling.Pool(5 * MIB), [MIB, 4 * MIB, 2 * MIB]) == 3 * MIB


def test_small_batches_do_not_keep_a_large_ones_memory_alive():
    pool = recycling.Pool()
    kept = [bytes_after_round(pool, [size * MIB]) // MIB for size in (64, 1, 64, 1, 1, 1, 1)]
    assert kept == [64, 64, 64, 64, 64, 0, 1]


def test_a_snapshot_keeps_a_bounded_number_of_bytes_and_gives_the_same_bits_beyond_them():
    """Each stride has a form of its own in the data gradient. The third call of a shape is a recorded one."""
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((64, 64, 8), "f"), rng.standard_normal((1, 64, 64), "f")
    snapshot = kernels.pack(w)
    for stride in range(1, 25):
        dy = kernels.conv(x, w, stride=stride)
        expected = kernels.conv_transpose(dy, w, stride=stride)
        for _ in range(4):
            assert np.array_equal(kernels.conv_transpose(dy, snapshot, stride=stride), expected)
    assert 8 * w.nbytes < sum(array.nbytes for array in (snapshot._weights, *snapshot._forms.values())) < 11 * w.nbytes


def test_a_changing_rate_or_operand_compiles_nothing():
    p = optim.Parameter(np.ones(3, "f"))
    opt, routines = optim.Adam([p], lr=optim.schedules.Exponential(0.1, 0.9)), set()
    for step in range(20):
        p.grad = kernels.elementwise(lambda a, b: a * b, p.data, 1 + step / 10)
        opt.param_groups[0]["weight_decay"] = step / 100
        opt.step()
        routines.add(len(ROUTINES))
    assert len(routines) == 1
