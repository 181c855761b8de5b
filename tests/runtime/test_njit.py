"""Operations that are called from `@njit` code give what they give in Python. docs/numba.md has the plain cases."""

import concurrent.futures

import hostile
import numpy as np
import pytest
from numba import njit, prange, typeof, types
from numba.core.errors import TypingError
from support import run_python

import hotloop
from hotloop import kernels
from hotloop.kernels.cpu.runtime import detached
from hotloop.kernels.njit import sites
from hotloop.kernels.njit.constants import ConstantType
from hotloop.kernels.njit.lowering import signature_of
from hotloop.kernels.njit.results import check_callable
from hotloop.kernels.primitives import Item, Ptr, kernel


def normal(*shapes, dtype="f4"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_same(got, expected):
    assert type(got).__name__ == type(expected).__name__
    if isinstance(expected, tuple):
        assert getattr(got, "_fields", ()) == getattr(expected, "_fields", ())
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif expected is not None:
        np.testing.assert_array_equal(got, expected, strict=True)


def copied(args):
    return [arg.copy("K") if isinstance(arg, np.ndarray) else arg for arg in args]


def compare(function, *args):
    """The results, and what is left in the arguments, are those of Python."""
    ours, pythons = copied(args), copied(args)
    assert_same(function(*ours), function.py_func(*pythons))
    assert_same(tuple(ours), tuple(pythons))


def compare_errors(function, *args):
    before = copied(args)
    with pytest.raises((TypeError, ValueError)) as expected:
        function.py_func(*args)
    for _ in range(2):
        with pytest.raises(expected.type) as got:
            function(*args)
        assert str(got.value) == str(expected.value)
    assert_same(tuple(args), tuple(before))


@pytest.fixture
def without_python(monkeypatch):
    """Fails a call that the compiled half leaves to Python."""
    monkeypatch.setattr(sites.Site, "call", lambda site, *_: 1 / 0)


@njit(nogil=True)
def product(a, b, out):
    return kernels.matmul(a, b, out=out)


def gated(z, gate, scale):
    return z * kernels.math.sigmoid(gate) * scale


PACKED = kernels.pack(normal((5, 7))[0])


def test_products_and_convolutions(without_python):
    @njit
    def products(a, b, gate, scale, activation):
        y = kernels.matmul(a, PACKED, activation=gated, operands=(gate, scale))
        every = kernels.matmul_backward(y, a, b, activation=gated, operands=(gate, scale))
        some = kernels.matmul_backward(y, a, b, needs=(False, True, True), out=(None, None, gate[0]), accumulate=True)
        return y, every, some, kernels.matmul(a[0], b, activation=activation), kernels.matmul(b[:, 0], a[1])

    for scale, activation in (0.5, "relu"), (2.0, "identity"):
        compare(products, *normal((3, 5), (5, 7), (3, 7)), scale, activation)

    @njit
    def convolutions(x, w, stride):
        y = kernels.conv(x, w, stride=(stride, 1), padding="same", activation=lambda z: 2 * z)
        return y, kernels.conv_backward(y, x, w, stride=(stride, 1), padding="same")

    for channels, stride in (3, 1), (3, 2), (1, 1):
        compare(convolutions, *normal((2, channels, 6, 5), (4, channels, 3, 3)), stride)


@njit
def losses(logits, labels, targets, weight, delta):
    value = kernels.softmax_cross_entropy(logits, labels, weight)
    return (
        value,
        kernels.softmax_cross_entropy_backward(logits, labels, dloss=value),
        kernels.loss("huber", logits, targets, reduction="none", delta=delta),
        kernels.huber_loss_backward(logits, targets, targets, delta=delta, dloss=weight),
    )


def test_losses(without_python):
    logits, targets = normal((4, 3), (4, 3))
    for weight, delta in (1, 0.5), (3, 2.0):
        compare(losses, logits, np.array([0, 2, 1, 2]), targets, weight, delta)


def test_losses_check_their_numbers():
    logits, targets = normal((4, 3), (4, 3))
    for labels, delta in ([0, 3, 1, 2], 1.0), ([0, -1, 1, 2], 1.0), ([0, 1, 1, 2], 0.0), ([0, 1, 1, 2], np.nan):
        compare_errors(losses, logits, np.array(labels), targets, 1, delta)


@njit
def adam(param, grad, first, second, peak, step, lr, beta, decoupled):
    kernels.adam_step(param, grad, first, second, step, lr=lr, betas=(0.8, beta), weight_decay=0.1, maximize=True)
    return kernels.adam_step(
        param, grad, first, second, step, weight_decay=lr, decoupled_weight_decay=decoupled, max_exp_avg_sq=peak
    )


@njit
def proximal(table, grad, indices, rate):
    kernels.sparse_apply_proximal_gradient_descent(table, rate, 0.1, 0, grad, indices[::2])
    return kernels.apply_proximal_gradient_descent(table[:3], rate, 0.2, 0.3, grad)


def test_updates(without_python):
    arrays = map(np.abs, normal(*[(3, 5)] * 5, dtype="f8"))
    param, grad, *states = arrays
    for step, lr, decoupled in (1, 0.1, False), (2, 0.03, True), (1000, 0.0, True):
        compare(adam, param, grad, *states, step, lr, 0.99, decoupled)
    for rate in 0.1, 0.7:
        compare(proximal, *normal((300, 4), (3, 4)), np.array([5, -1, 0, -1, 5], np.int8), rate)


def test_updates_check_before_they_write():
    param, grad, *states = map(np.abs, normal(*[(3, 5)] * 5, dtype="f8"))
    for step, lr, beta in (0, 0.1, 0.9), (1, -1.0, 0.9), (1, np.inf, 0.9), (1, 0.1, 1.0):
        compare_errors(adam, param, grad, *states, step, lr, beta, False)
    compare_errors(adam, param, param, *states, 1, 0.1, 0.9, False)
    compare_errors(proximal, *normal((300, 4), (3, 4)), np.array([5, 0, 0, 0, -100], np.int8), 0.1)
    compare_errors(proximal, *normal((5, 4), (3, 4)), np.array([1, 0, 0, 0, 5], np.int8), 0.1)


def type_of(value):
    if isinstance(value, tuple | list):
        return types.Tuple([*map(type_of, value)])
    return ConstantType(value) if callable(value) or isinstance(value, str) else typeof(value)


def test_every_operation_is_typed_as_python_returns_it_or_is_refused():
    """Compiling a call of each would take too long, so this compares only the types."""
    refused = set()
    for name, given in hostile.calls(np.random.default_rng(0)).items():
        function, given = getattr(kernels, name), {key: value for key, value in given.items() if key != "out"}
        args, keywords = hostile.call(lambda *args, **keywords: (args, keywords), given)
        try:
            check_callable(function)
            typed = signature_of(function, [*map(type_of, args)], {key: type_of(keywords[key]) for key in keywords})
        except TypingError:
            refused.add(name.removesuffix("_backward"))
        else:
            typed.pysig.results.paired_with_new(hostile.call(function, given))  # which raises if they differ
    assert refused == {"RowSparse", "cell", "embedding", "gru", "lstm", "pack", "recurrent", "rnn", "selective_scan"}


def standardised(row, x, shift):
    return x - row.mean(x) + shift, row.max(x)


def test_other_operations():
    @njit
    def others(x, rows, indices, seed):
        return (
            kernels.batch_norm(x),
            kernels.max_pool_backward(kernels.max_pool(x, 2), x, 2),
            kernels.dropout(rows, 0.5, seed=seed),
            kernels.elementwise_backward(rows, gated, rows, rows[0], 2.0),
            kernels.embedding(rows, indices),
            kernels.rowwise(standardised, rows, seed, out=(None, np.empty_like(rows[:, :1]))),
        )

    for seed in 1, 2:
        compare(others, *normal((2, 4, 4, 4), (3, 5)), np.array([[0, 2], [1, 1]]), seed)


def test_a_bad_call_raises_pythons_error():
    a, b, out = normal((4, 4), (4, 4), (4, 4))
    assert product(a, b, out) is out
    compare_errors(product, a, b, a)
    compare_errors(product, a, b[:3], out)
    compare_errors(product, a, b.astype("f8"), out)
    compare_errors(product, a, b, np.broadcast_to(out, out.shape))

    @njit
    def catching(a, b):
        try:
            kernels.matmul(a, b)
        except Exception:
            return False
        return True

    assert [catching(a, b[:3]), catching(a, b)] == [False, True]


def test_arrays_that_only_python_can_judge():
    both, b = normal((4, 8), (4, 4))
    expected = kernels.matmul(both[:, :4], b)
    np.testing.assert_array_equal(product(both[:, :4], b, both[:, 4:]), expected)  # they interleave
    compare(product, b[:0], b, None)

    @njit
    def unaligned(raw, b):
        return kernels.matmul(raw[1:].view(np.float32), b)

    assert_same(unaligned(np.frombuffer(bytearray(b"\0" + b[0].tobytes()), "u1"), b), kernels.matmul(b[0], b))


@kernel
def shift(item: Item, x: Ptr, by: float, times: int):
    x[item.number] += by * times


@njit
def summed_loss(y, labels):
    return kernels.softmax_cross_entropy(y, labels, reduction="sum").item()


@njit(parallel=True)
def in_parallel(x, w, labels):
    total = 0.0
    for i in prange(len(x)):
        y = kernels.matmul(x[i], PACKED, activation=gated, operands=(x[i, :, :1], 2.0))
        shift.launch(7, y[0], i, 2)
        total += summed_loss(y, labels[i])
        kernels.matmul_backward(y, x[i], PACKED, needs=(False, True, False), out=(None, w[i], None))
    return total


def test_prange_gives_the_same_results_and_errors():
    x, w = normal((64, 3, 5), (64, 5, 7))
    labels, expected = np.zeros((64, 3), int), w.copy()
    assert in_parallel(x, w, labels) == pytest.approx(in_parallel.py_func(x, expected, labels), rel=1e-12)
    np.testing.assert_array_equal(w, expected)
    for places in [0], [63], slice(None):
        bad = labels.copy()
        bad[places] = 7
        with pytest.raises(ValueError, match=r"labels must be in \[0, 7\), got 7"):
            in_parallel(x, w, bad)
    with pytest.raises(ValueError, match=r"out\[1\] \(db\) must have shape"):
        in_parallel(x, w[:, 1:].copy(), labels)


def test_threads_share_a_table_that_stays_bounded(monkeypatch):
    monkeypatch.setattr(detached, "MOST_BYTES", 16 << 10)
    a, b = normal((300, 96), (96, 96))
    lengths = [*range(1, 300, 10)] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for length, y in zip(lengths, pool.map(lambda length: product(a[:length], b, None), lengths), strict=True):
            np.testing.assert_array_equal(y, kernels.matmul(a[:length], b))
    product(a[:2], b, None)
    assert detached.table().nbytes <= 16 << 10
    assert not detached.table()._dropped


def test_a_call_follows_the_settings(monkeypatch):
    published, publish = [], detached.Table.publish
    monkeypatch.setattr(detached.Table, "publish", lambda *args: (published.append(args[4]), publish(*args)))
    a, b = normal((256, 256), (256, 256))
    for count in 2, 1:
        hotloop.set_num_threads(count)
        for _ in range(2):
            compare(product, a, b, None)
    assert published == [2, 1]


def test_what_cannot_be_compiled_says_why():
    x = np.ones((2, 2), "f4")
    for function, message in [
        (lambda x: kernels.pack(x), "kernels.pack cannot be called from @njit code"),
        (lambda x: kernels.lstm(x, x, x), "kernels.lstm cannot be called from @njit code"),
        (lambda x: kernels.matmul(x, x, stride=2), "unexpected keyword argument 'stride'"),
        (lambda x: kernels.conv(x, x, stride=[1, 1]), "Write a tuple"),
        (lambda x: kernels.matmul_backward(x, x, x, needs=(True, x.size > 1, True)), "needs .* must be written out"),
    ]:
        with pytest.raises(TypingError, match=message):
            njit(function)(x)


def test_numbas_cache_leaves_the_function_out_and_nothing_leaks(tmp_path, monkeypatch):
    (tmp_path / "cached.py").write_text(
        "from numba import njit\nfrom hotloop import kernels\n"
        "inner = njit(lambda a: kernels.matmul(a, a))\n"
        "@njit(cache=True)\ndef outer(a):\n    return inner(a) + inner(a[:0, :0]).sum()\n"
    )
    monkeypatch.setenv("NUMBA_NRT_STATS", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    code = """
        import sys, numpy as np, pytest, hotloop
        assert "hotloop.kernels.njit.lowering" not in sys.modules
        sys.path.insert(0, ".")
        from cached import outer
        from numba.core.runtime import rtsys
        with pytest.warns(Warning, match="Cannot cache"):
            assert (outer(np.ones((2, 2), "f4")) == 2).all()
        counts = rtsys.get_allocation_stats()
        assert counts.mi_alloc == counts.mi_free > 0
    """
    run_python(code, cwd=tmp_path)
    assert not [*tmp_path.rglob("*.nbc")]
