"""A call that repeats runs its plan, without the checks of shapes, and must not differ from the first."""

import concurrent.futures
import math
import operator
import pickle
import weakref

import hostile
import numpy as np
import pytest

import hotloop
from hotloop import kernels
from hotloop.kernels.core import checks, layout, plan
from hotloop.kernels.core.plan import plans
from hotloop.kernels.core.views import NeedsValues, View
from hotloop.kernels.cpu import backend as cpu
from hotloop.kernels.ops import dispatch
from hotloop.kernels.ops.dispatch import planned
from hotloop.kernels.ops.recurrent_arguments import Saved

CALLS = hostile.calls(np.random.default_rng(0))
NO_ARRAYS = "RowSparse", "cell", "embedding_backward", "pack"  # they give other objects


def arrays_in(value):
    if isinstance(value, tuple | list) and not isinstance(value, Saved):  # whose spare lanes hold anything
        return [array for part in value for array in arrays_in(part)]
    return [value] if isinstance(value, np.ndarray) else []


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("name", [name for name in CALLS if name not in NO_ARRAYS])
def test_a_repeated_call_is_not_planned_again_and_gives_the_same_bits(name, with_out, monkeypatch):
    def results(given):
        given = {key: value for key, value in given.items() if with_out or key not in ("out", "accumulate")}
        made = arrays_in(hostile.call(getattr(kernels, name), given))
        return [(array.strides, array.tobytes()) for array in made]

    first, other, again = (hostile.calls(np.random.default_rng(seed))[name] for seed in (1, 0, 1))
    expected = results(first)
    monkeypatch.setattr(dispatch, "new_planner", None)
    assert results(other) != expected == results(again)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "gates", "more"),
    [
        ("lstm", 4, {"bias": (20,), "c0": (2, 5), "peephole": (3, 5)}),
        ("lstm", 4, {}),
        ("gru", 3, {"b_hh": (15,)}),
        ("rnn", 1, {"bias": (5,), "gain": (2, 5)}),
    ],
)
def test_so_does_a_recurrent_one_and_it_saves_the_same(name, gates, more, packed, training, monkeypatch):
    def results(out):
        gradients = getattr(kernels, name + "_backward")(np.cos(out.y), out.saved) if training else [out.saved]
        return [array if array is None else (array.strides, array.tobytes()) for array in (*out[:-1], *gradients)]

    def call(seed):
        draw = np.random.default_rng(seed).standard_normal
        given = {key: draw(shape) for key, shape in {**more, "h0": (2, 5)}.items()}
        given_weights = weights if packed else [w * seed for w in weights]
        return getattr(kernels, name)(draw((2, 3, 4)), *given_weights, **given, training=training)

    weights = [np.random.default_rng(0).standard_normal((gates * 5, n)) for n in (4, 5)]
    weights = list(map(kernels.pack, weights)) if packed else weights
    plans.clear()
    expected, _ = results(call(1)), call(2)
    with monkeypatch.context() as patch:
        patch.setattr(checks, "real", None)
        first, other = call(1), call(2)
    assert results(first) == expected != results(other)


X, W = np.arange(50.0).reshape(1, 2, 5, 5), np.arange(36.0).reshape(2, 2, 3, 3)


def test_what_only_looks_the_same_is_still_checked():
    for _ in range(3):
        kernels.conv(X, W, stride=1, padding=(1, 1))
    for options in {"stride": True, "padding": (1, 1)}, {"stride": 1, "padding": (1, 1.0)}:
        with pytest.raises(TypeError, match="must be an integer"):
            kernels.conv(X, W, **options)
    with pytest.raises(TypeError, match="plain array"):
        kernels.conv(X, np.ma.array(W), stride=1, padding=(1, 1))


def test_one_array_given_twice_and_views_with_gaps():
    a, b, bias = np.arange(9.0).reshape(3, 3), np.eye(3)[::-1].copy(), np.arange(6.0)[::2]
    for left, right in [(a, a)] * 3 + [(a, b), (b, a)]:
        bias += 1
        np.testing.assert_array_equal(kernels.matmul(left, right), left @ right)
        np.testing.assert_array_equal(kernels.matmul(left, right, bias), left @ right + bias)


def test_threads_share_no_temporaries():
    def work(scale):
        return all((kernels.max_pool(X * scale, 2) == X[..., 1::2, 1::2] * scale).all() for _ in range(2000))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1, 2, 3, 4]))


def test_a_change_of_algorithm_is_followed():
    x, w = (np.random.default_rng(0).standard_normal(size, np.float32) for size in [(1, 32, 22, 22), (128, 32, 3, 3)])
    direct = kernels.conv(x, w, padding=1, algorithm="direct")
    assert not any(np.array_equal(kernels.conv(x, w, padding=1), direct) for _ in range(3))
    try:
        hotloop.set_conv_algorithm("direct")
        np.testing.assert_array_equal(kernels.conv(x, w, padding=1), direct)
    finally:
        hotloop.set_conv_algorithm("auto")


def test_a_plan_is_not_kept_if_a_setting_changes_while_it_is_made():
    @planned()
    def algorithm_then_changed(x):
        algorithm = hotloop.get_conv_algorithm()
        hotloop.set_conv_algorithm("direct")
        return algorithm

    assert [algorithm_then_changed(X) for _ in range(2)] == ["auto", "direct"]


def test_gradients_with_those_of_operands_can_be_pickled():
    options = {"activation": lambda z, gate: z * gate, "operands": (X[0, 0],)}
    gradients = kernels.matmul_backward(X[0, 0], X[0, 0], X[0, 1], **options)
    np.testing.assert_equal(pickle.loads(pickle.dumps(gradients)), tuple(gradients))


def test_out_is_filled_and_still_checked(monkeypatch):
    memory, b = np.arange(18.0).reshape(6, 3), np.eye(3)[::-1].copy()
    for _ in range(2):
        kernels.matmul(memory[:3], b, out=memory[3:])
    with monkeypatch.context() as patch:
        patch.setattr(checks, "real", None)
        out = memory[:3]
        assert kernels.matmul(memory[3:], b * 2, out=out) is out
    np.testing.assert_array_equal(out, np.arange(9).reshape(3, 3) * 2)
    before = memory.copy()
    for rows in slice(0, 3), slice(2, 5):
        with pytest.raises(ValueError, match="out must not share memory with a"):
            kernels.matmul(memory[:3], b, out=memory[rows])
    (out := memory[3:]).flags.writeable = False
    with pytest.raises(ValueError, match="out must be writeable"):
        kernels.matmul(memory[:3], b, out=out)
    np.testing.assert_array_equal(memory, before)


def test_packed_weights_are_told_apart_and_let_go():
    for scale in range(1, 5):  # each takes the address of the last
        packed = kernels.pack(W * scale)
        for _ in range(3):
            np.testing.assert_array_equal(kernels.conv(X, packed), kernels.reference.conv(X, W * scale))
        memory = weakref.ref(packed._weights)
        del packed
        assert memory() is None


def test_a_mask_of_reals_is_read_in_every_call():
    x, w = np.ones((1, 2, 1)), np.ones((1, 1))
    for mask in [[1.0, 0.0]] * 3 + [[0.0, 1.0]]:
        np.testing.assert_allclose(kernels.rnn(x, w, w, mask=np.array([mask])).y.ravel(), np.tanh(mask))


def test_a_call_that_overwrites_its_mask_reads_it_first():
    x, w = np.ones((2, 1, 1)), np.ones((1, 1))
    for _ in range(3):
        kernels.rnn(x, w, w, mask=(mask := np.ones((2, 1))), out=mask[..., None])
        np.testing.assert_allclose(mask, np.tanh(1))


def test_flags_are_told_from_equal_numbers():
    kernels.huber_loss_backward(X, X, needs=(True, False, False))
    with pytest.raises(TypeError, match="each of needs must be True or False"):
        kernels.huber_loss_backward(X, X, needs=(1.0, 0.0, 0.0))


def test_run_time_numbers_change_without_a_new_plan_and_are_checked_in_every_run(monkeypatch):
    def calls(value):
        return (
            kernels.huber_loss(X, -X, value, delta=value),
            kernels.huber_loss_backward(X, -X, dloss=value)[0],
            kernels.dropout(X, value, seed=int(8 * value)),
            kernels.elementwise(operator.mul, X, value),
        )

    expected = calls(0.25)
    plans.clear()
    calls(0.5)
    monkeypatch.setattr(dispatch, "new_planner", None)
    np.testing.assert_equal(calls(0.25), expected)
    with pytest.raises(ValueError, match="delta must be positive"):
        kernels.huber_loss(X, -X, 1.0, delta=-1.0)
    with pytest.raises(ValueError, match="rate must be in"):
        kernels.dropout(X, 1.5, seed=0)


def test_class_numbers_and_indices_are_checked_in_every_run():
    logits = np.zeros((2, 3))
    for call in (lambda i: kernels.softmax_cross_entropy(logits, i), lambda i: kernels.embedding(logits.T.copy(), i)):
        call(np.array([0, 2]))
        with pytest.raises(ValueError, match=r"must be in \[0, 3\)"):
            call(np.array([0, 3]))


def test_arrays_that_interleave_are_apart():
    memory = np.arange(12.0)
    for _ in range(2):
        kernels.activate(memory[::2], "relu", out=memory[1::2])
    assert memory.tolist() == np.repeat(np.arange(0, 12, 2), 2).tolist()
    with pytest.raises(ValueError, match="out must not share memory with x"):
        kernels.activate(memory[:-2:2], "relu", out=memory[2::2])


def test_a_formula_that_reads_a_changing_object_is_traced_in_every_call():
    factors = [2.0]
    for factors[0] in 2.0, 3.0:
        assert kernels.activate(np.ones(1), lambda x: x * factors[0]) == factors[0]


def test_such_a_formula_is_planned_once_for_each_trace(monkeypatch):
    factors, x, w = [2.0], np.ones((1, 1)), np.ones((1, 1))
    cell = kernels.cell()(lambda x, r, h, state, p: x[0] * factors[0])

    def results():
        y, _, _, saved = kernels.recurrent(cell, x[None], w, w)
        yield kernels.recurrent_backward(np.ones_like(y), saved).dx
        yield kernels.activate(x, lambda x: x * factors[0])
        yield kernels.elementwise(lambda a, b: a * b * factors[0], x, w)
        yield kernels.matmul(x, w, activation=lambda z, b: z * b * factors[0], operands=(x,))

    for factors[0] in 2.0, 3.0:
        assert [y.item() for y in results()] == factors * 4
    monkeypatch.delattr(dispatch, "new_planner")
    for factors[0] in 2.0, 3.0:
        assert [y.item() for y in results()] == factors * 4


def test_formulas_that_differ_only_in_their_gradient_have_different_plans():
    x = np.zeros(1)
    for function in kernels.math.relu, lambda x: kernels.math.at_least(x, 0), lambda x: kernels.math.maximum(x, 0):
        holder = [function]
        dx = kernels.activate_backward(x + 1, x, lambda x: holder[0](x)).dx  # noqa: B023
        assert dx == kernels.activate_backward(x + 1, x, function).dx


def test_a_plan_keeps_none_of_the_callers_arrays():
    x, w = X.copy(), W.copy()
    watched = [weakref.ref(array) for array in (x, w, kernels.conv(x, w))]
    del x, w
    assert [watch() for watch in watched] == [None] * 3


@planned()
def chain(x, links):
    for _ in range(links):
        x = kernels.activate(x, "tanh")
    return x


def test_operations_on_views_join_into_one_plan_whose_temporaries_share_memory(monkeypatch):
    programs, link = [], cpu.link
    monkeypatch.setattr(cpu, "link", lambda program: programs.append(program) or link(program))
    x = expected = np.linspace(-2, 2, 1024)
    plans.clear()
    y = chain(x, 9)
    (program,) = programs
    assert (len(program.steps), program.workspace_bytes) == (9, 2 * x.nbytes)
    for _ in range(9):
        expected = kernels.activate(expected, "tanh")
    np.testing.assert_array_equal(y, expected)


def test_in_the_test_mode_each_temporary_is_an_allocation(monkeypatch):
    sizes, aligned = [], layout.aligned
    monkeypatch.setattr(plan, "SEPARATE_BUFFERS", True)
    monkeypatch.setattr(layout, "aligned", lambda size, *rest: sizes.append(size) or aligned(size, *rest))
    plans.clear()
    chain(x := np.ones(12345), 4)
    plans.clear()
    assert sizes.count(x.nbytes) == 4


def test_a_function_that_reads_a_result_runs_on_the_arrays():
    @planned()
    def larger(x):
        y = kernels.activate(x, "relu")
        seen.append(type(y))
        return y if y.sum() > 1 else x

    seen = []
    assert [larger(np.array([value, -1.0])).tolist() for value in (2.0, 0.5)] == [[2, 0], [0.5, -1]]
    assert seen == [View, np.ndarray, np.ndarray]


def random_view_maker(rng, shape):
    def entry(length):
        ends = [None, *range(-length - 1, length + 2)]
        if length and rng.random() < 0.25:
            return int(rng.integers(-length, length))
        return slice(rng.choice(ends), rng.choice(ends), rng.choice([None, None, 2, -1]))

    index = [entry(length) if rng.random() < 0.5 else slice(None) for length in shape[: rng.integers(len(shape) + 1)]]
    index.insert(rng.integers(len(index) + 1), None)
    factors = [length for total in shape for length in ((2, total // 2) if total % 2 == 0 else (total,))]
    cut = rng.integers(len(factors) + 1)
    order = rng.permutation(len(shape)).tolist()
    return rng.choice([
        lambda a: a[tuple(index)],
        lambda a: a[..., ::-1],
        lambda a: a.transpose(order),
        lambda a: a.reshape(math.prod(factors[:cut]), *factors[cut:], copy=False),
        lambda a: np.broadcast_to(a, (2, *shape)),
        lambda a: np.moveaxis(a, 0, -1),
        lambda a: np.expand_dims(a, -1),
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(8))
def test_views_are_made_as_numpy_makes_them(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        whole = array = np.arange(144.0).reshape(2, 3, 4, 6)
        planner = dispatch.new_planner(None)
        view = planner.like(planner.given(), array)
        for _ in range(4):
            make = random_view_maker(rng, array.shape)
            try:
                array = make(array)
            except ValueError:
                with pytest.raises(ValueError, match="without a copy"):
                    make(view)
            else:
                view = make(view)
            assert (view.shape, view.flags.c_contiguous) == (array.shape, array.flags.c_contiguous)
        np.testing.assert_array_equal(planner.finish(view).run([whole]), array)


@pytest.mark.parametrize("read", [np.asarray, np.sum, bool, lambda v: v + 1, lambda v: v.item(), lambda v: v[[0]]])
def test_a_view_cannot_be_read(read):
    planner = dispatch.new_planner(None)
    with pytest.raises(NeedsValues):
        read(planner.like(planner.given(), np.ones(1)))
