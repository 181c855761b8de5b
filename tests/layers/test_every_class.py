"""Every layer and vertex through the contract, its oracle, a gradient check, and saving and loading."""

import copy
import inspect
import json

import numpy as np
import pytest
import torch
from layer_cases import CASES, Rig
from layer_oracles import zeroed
from own_layers import CUSTOM, N
from support import assert_close, assert_gradient, leaves

import hotloop
from hotloop import layers as L
from hotloop import optim, training
from hotloop.kernels.core import layout
from hotloop.kernels.formulas import tracing
from hotloop.kernels.ops import copying
from hotloop.layers.core.shapes import fits

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def test_the_table_has_every_class():
    units = [unit for case in CASES.values() for unit in Rig(case, np.float64).net._units()]
    public = [getattr(module, name) for module in (L, L.preprocessors) for name in module.__all__]
    classes = {kind for kind in public if isinstance(kind, type) and issubclass(kind, L.Trainable)}
    used = {
        kind
        for kind in classes
        for unit in units
        if type(unit) is kind or (inspect.isabstract(kind) and isinstance(unit, kind))
    }
    assert classes - used == {L.Trainable, L.MultiLayerNetwork, L.ComputationGraph}
    assert len(classes) > 76


@each_case
def test_the_contract(case, dtype):
    rig = Rig(case, dtype)
    net, unit = rig.net, rig.unit
    for trainable in net, unit, *net.vertices.values():
        params, gradients, table = trainable.params(), trainable.gradients_view(), trainable.param_table()
        assert params.shape == gradients.shape == (trainable.num_params(),)
        assert params.dtype == gradients.dtype == dtype
        assert not np.shares_memory(params, gradients)
        params[...] = gradients[...] = np.arange(params.size)
        assert sorted(value for view in table.values() for value in view.flat) == list(range(params.size))
        assert all(map(np.array_equal, table.values(), trainable.gradient_table().values()))
        assert json.loads(json.dumps(trainable.config)) == trainable.config
        assert L.from_config(trainable.config, CUSTOM).config == trainable.config
    table = unit.param_table()
    assert all(np.shares_memory(view, net.params()) for view in table.values())
    assert [key for key in net.param_table() if key.startswith("it_")] == [f"it_{key}" for key in table]
    hidden = [key for key in table if key == "vb" or key.startswith(("pZXLog", "d0", "pXZ"))]
    assert list(unit.param_table(backprop_only=True)) == [key for key in table if key not in hidden]
    for key in table:
        divided = key not in ("mean", "var", "log10stdev")
        assert unit.updater_divide_by_minibatch(key) is net.updater_divide_by_minibatch(f"it_{key}") is divided
    learned = (
        [] if "Frozen" in type(unit).__name__ else [k for k in table if k not in ("mean", "var", "log10stdev", "cL")]
    )
    assert [id(param.data) for param in unit.parameters()] == [id(table[key]) for key in learned]


def reals(array):
    return None if array is None else torch.tensor(array * (1 if array.dtype.kind == "i" else np.float64(1)))


@each_case
def test_values_and_gradients_agree_with_pytorch(case, dtype):
    rig = Rig(case, dtype)
    net, table = rig.net, rig.unit.param_table()
    p = dict(zip(table, leaves(*table.values()), strict=True))
    xs = [*map(torch.tensor, rig.x)] if case.indices else leaves(*rig.x)
    shown = xs if case.indices else map(zeroed, xs, map(reals, rig.mask))
    given = *shown, *map(reals, rig.mask), *([reals(rig.y), reals(rig.masks["label_mask"])] if case.labels else [])

    def oracle(**mode):
        result = case.oracle(p, *given, **mode)
        return result if case.labels else (result, (result * reals(rig.y)).sum())

    y, loss = oracle()
    assert_close(net.output(rig.x, mask=rig.mask), y, dtype)
    assert fits(y.shape[1:], *net.output_shapes.values())
    tolerance = {
        "rel": 100 * float(np.finfo(dtype).eps),
        "abs": 500 * float(np.finfo(dtype).eps),
    }  # a sum of terms of either sign
    assert net.score(rig.x, rig.y, **rig.masks) == pytest.approx(loss.item() / N, **tolerance)
    if case.random:
        assert rig.score() != pytest.approx(loss.item() / N, **tolerance)
        return
    loss = oracle(training=True)[1] if "training" in inspect.signature(case.oracle).parameters else loss
    net.gradients_view()[...] = np.nan
    assert rig.score() == pytest.approx(loss.item() / N, **tolerance)
    if loss.requires_grad:
        loss.backward()
    expected = {f"it_{key}": leaf for key, leaf in p.items()} | {f"dx{i}_x": x for i, x in enumerate(xs)}
    for key, gradient in net.gradient_table().items():
        assert np.isfinite(gradient).all()
        if net.updater_divide_by_minibatch(key):
            leaf = expected[key]
            assert_close(gradient, torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, dtype, ulps=64)


@each_case
def test_gradients_agree_with_finite_differences(case):
    rig, rng = Rig(case, np.float64), np.random.default_rng(1)
    rig.score()
    table, gradients = rig.net.param_table(), {key: g / N for key, g in rig.net.gradient_table().items()}
    learning = {id(param.data) for param in rig.net.parameters() if param.grad is not None}
    checked = [key for key in table if id(table[key]) in learning or key == "it_cL"]
    assert bool(checked) != isinstance(rig.unit, L.FrozenLayer | L.FrozenVertex)
    for key in checked:
        assert_gradient(rig.score, table[key], gradients[key], rng, probes=2)


@each_case
def test_a_loaded_or_copied_network_trains_on_with_the_same_bits(case, dtype, tmp_path):
    rig = Rig(case, dtype)
    original = rig.net, optim.Adam(rig.net.parameters(), lr=0.01)
    training.train_on_batch(*original, rig.x, rig.y, **rig.masks)
    hotloop.save(tmp_path / "model", *original)
    pairs = original, hotloop.load(tmp_path / "model", CUSTOM), copy.deepcopy(original)
    losses = {training.train_on_batch(*pair, rig.x, rig.y, **rig.masks) for pair in pairs}
    assert len(losses) == len({net.params().tobytes() for net, _ in pairs}) == 1
    assert pairs[1][0].config == rig.net.config


@pytest.mark.parametrize(
    "case",
    [c for c in CASES.values() if c.masked and not c.labels],
    ids=[n for n, c in CASES.items() if c.masked and not c.labels],
)
def test_the_mask_that_is_handed_on_suits_the_outputs(case):
    rig = Rig(case, np.float64)
    batch = rig.net._inputs(rig.x, rig.mask)
    with rig.net._running(batch, False) as run:
        rig.net._forward(run, batch, [index := rig.net._index("it")])
    y, mask = run.values[index], run.masks[index]
    ends = isinstance(rig.unit, L.GlobalPoolingLayer | L.LastTimeStepVertex) or (
        isinstance(rig.unit, L.BidirectionalLayer) and y.ndim == 2
    )
    assert (mask is None) == ends
    if not ends:
        assert mask.dtype == bool
        assert mask.shape == {2: (len(y), 1), 3: y.shape[:2], 4: (len(y), 1, *y.shape[2:])}[y.ndim] or mask.shape == (
            len(y),
            1,
            1,
            1,
        )


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if not (case.labels or case.random or "and back" in name)]
)
def test_a_unit_can_be_run_on_its_own(name):
    rig = Rig(CASES[name], np.float64)
    # In the memory order that a network gives its images, since the order of a sum may follow it.
    unit, x, mask = (
        rig.unit,
        [copying.dense(v, layout.channels_last(v.ndim)) if v.ndim > 3 else v for v in rig.x],
        rig.mask,
    )
    rig.score()
    expected = unit.gradients_view().copy()
    y = unit.forward(x[0], True, mask[0]) if isinstance(unit, L.Layer) else unit.forward(x, True, mask)
    unit.backward(rig.y)
    assert y.shape == rig.y.shape
    np.testing.assert_array_equal(unit.gradients_view(), expected)


@each_case
def test_a_steady_pass_traces_no_formula(case, monkeypatch):
    rig = Rig(case, np.float64)
    first = rig.score()
    monkeypatch.setattr(tracing, "arguments", None)
    assert rig.score() == first
