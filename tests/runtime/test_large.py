"""Losses and sparse updates at scale: accuracy, memory, mapped tables, and callers that race."""

import concurrent.futures
import threading

import numpy as np
import pytest
import torch
from support import peak_bytes

from hotloop import kernels
from hotloop.kernels import sparse_apply_proximal_gradient_descent as sparse_step
from hotloop.kernels.core import locking


def test_float32_sums_over_a_hundred_million_elements_stay_accurate():
    a, y = np.full((10**7, 10), 0.3, np.float32), np.zeros((10**7, 10), np.float32)
    one, w = float(a[0, 0]) ** 2 / 2, np.full((1, 10), 0.7, np.float32)
    np.testing.assert_allclose(kernels.huber_loss(a, y, reduction="sum"), one * 1e8, rtol=1e-6)
    np.testing.assert_allclose(kernels.huber_loss(a, y, a, reduction="mean_by_weight"), one, rtol=1e-6)
    dweights = kernels.huber_loss_backward(a, y, w, reduction="sum", needs=(False, False, True)).dweights
    np.testing.assert_allclose(dweights, one * 1e7, rtol=2e-6)


@pytest.mark.parametrize("shape", [(), (1000, 1), (1, 1000)])
def test_weights_are_not_expanded(shape):
    a, w = np.ones((1000, 1000), np.float32), np.ones(shape, np.float32)
    assert peak_bytes(lambda: kernels.huber_loss(a, a, w)) < 0.05 * a.nbytes
    assert peak_bytes(lambda: kernels.huber_loss_backward(a, a, w)) < 2.05 * a.nbytes


@pytest.mark.parametrize("duplicates", ["sequential", "sum"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_mapped_table_is_touched_only_where_it_is_updated(order, duplicates, tmp_path):
    path, shape = tmp_path / "table", (2**27 + 3, 16)  # 8 GiB of holes, with offsets beyond 32 bits
    var, rows = np.memmap(path, np.float32, "w+", shape=shape, order=order), np.array([2**27 + 2, 5], np.int32)
    grad = np.ones((2, 16), np.float32)
    assert peak_bytes(lambda: sparse_step(var, 1, 0.5, 0, grad, rows, duplicates=duplicates)) < 100_000
    var.flush()
    assert (kernels.embedding(np.memmap(path, np.float32, "r", shape=shape, order=order), rows) == -1).all()
    assert path.stat().st_blocks * 512 < var.nbytes / 20
    path.unlink()


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"indices must be in \[0, 3\), got 3 at indices\[1\]", {"indices": np.array([0, 3, 1])}),
        (ValueError, r"got -1 at indices\[1\]", {"indices": np.array([0, -1, 1], np.int32)}),
        (ValueError, "got 4294967296 at", {"indices": np.array([0, 1, 2**32])}),
        (ValueError, "indices must have one axis", {"indices": np.array([[0, 1, 2]])}),
        (TypeError, "indices must be integers", {"indices": ones(3)}),
        (ValueError, r"grad must have shape \(3, 2\), got \(1,\)", {"grad": ones(1)}),
        (ValueError, r"grad must have shape \(0, 2\)", {"indices": [], "grad": ones(0, 3)}),
        (TypeError, "grad must be float32", {"grad": np.ones((3, 2))}),
        (ValueError, r"alpha must have shape \(\)", {"alpha": ones(1)}),
        (TypeError, "l2 must be a real number", {"l2": None}),
        (ValueError, "duplicates must be one of", {"duplicates": "mean"}),
        (TypeError, "use_locking must be True or False", {"use_locking": "sum"}),
        (ValueError, "var must have at least one axis", {"var": ones()}),
        (ValueError, "rows that are not empty", {"var": ones(3, 0)}),
        (ValueError, "var must be writeable", {"var": np.broadcast_to(ones(2), (3, 2))}),
        (ValueError, "var must not share memory with grad", dict.fromkeys(("var", "grad"), ones(3, 2))),
    ],
)
def test_a_bad_sparse_update_changes_nothing(error, message, change):
    arguments = {"var": ones(3, 2), "alpha": 1, "l1": 0, "l2": 0, "grad": ones(3, 2), "indices": [0, 1, 2], **change}
    with pytest.raises(error, match=message):
        sparse_step(**arguments)
    assert (arguments["var"] == 1).all()


def test_racing_callers_lose_no_update_with_locking():
    """Each goes through its own view of the variable. Without the lock, most runs of this lose thousands."""
    var, count, calls = np.zeros((4, 16), np.float32), 20_000, 25
    views = var, var[::-1], var.view(), torch.from_numpy(var)
    grad, indices, start = -ones(count, 16), np.arange(count) % 4, threading.Barrier(4)

    def call_often(view):
        start.wait()
        for _ in range(calls):
            sparse_step(view, 1, 0, 0, grad, indices, use_locking=True)
            kernels.apply_proximal_gradient_descent(view, 1, 0, 0, grad[:4], use_locking=True)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(call_often, views))
    assert (var == 4 * calls * (count / 4 + 1)).all()


def test_a_lock_stops_only_locking_callers_of_the_same_memory():
    var = np.zeros((4, 2), np.float32)
    with concurrent.futures.ThreadPoolExecutor(3) as pool, locking.held(var[:2], True):
        waiting, elsewhere, unlocked = (
            pool.submit(sparse_step, view, 1, 0, 0, -ones(1, 2), [0], lock)
            for view, lock in ((var[1:2], True), (var[2:], True), (var, False))
        )
        elsewhere.result()
        unlocked.result()
        assert not concurrent.futures.wait([waiting], timeout=0.2).done
        assert var[:, 0].tolist() == [1, 0, 1, 0]
    assert var[:, 0].tolist() == [1, 1, 1, 0]
