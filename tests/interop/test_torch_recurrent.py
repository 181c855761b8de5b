"""PyTorch's recurrent layers and cells after `accelerate`, and the options of our recurrent functions."""

import copy
import io
import re

import numpy as np
import pytest
import torch
from recurrences import KINDS, Problem, random_mask
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import assert_same_loss_curves, at_any_size, needs_torchscript, strides  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import sequences
from hotloop.kernels import math as m
from hotloop.kernels.cpu.recurrent import passes
from hotloop.kernels.cpu.runtime import launcher
from hotloop.kernels.cpu.runtime.branches import side_by_side

pytestmark = [pytest.mark.usefixtures("at_any_size"), pytest.mark.filterwarnings("ignore:LSTM with projections")]

LAYERS = {
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
    "gru": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}
CELLS = {"lstm cell": (nn.LSTMCell, {}), "gru cell": (nn.GRUCell, {}), "rnn cell": (nn.RNNCell, {})}
DEEP = {"num_layers": 3, "bidirectional": True, "batch_first": True}
INFOS = [info for info in module_db if re.fullmatch(r"nn\.(LSTM|GRU|RNN)(Cell)?", info.name)]


def make(kind, features=3, dtype=torch.float64, **options):
    module, defaults = (LAYERS | CELLS)[kind]
    torch.manual_seed(0)
    return module(features, 5, dtype=dtype, **defaults | options)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def states(module, *batch):
    layers = [module.num_layers * (1 + module.bidirectional)] if isinstance(module, nn.RNNBase) else []
    h, c = normal(*layers, *batch, getattr(module, "proj_size", 0) or 5), normal(*layers, *batch, 5)
    return (h, c) if isinstance(module, nn.LSTM | nn.LSTMCell) else h


def sequence(module, steps=4, batch=2):
    features = module.input_size
    if isinstance(module, nn.RNNCellBase):
        return normal(batch, features)
    return normal(batch, steps, features) if module.batch_first else normal(steps, batch, features)


def reals(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def total(results):
    return sum((result * (i + 1)).sin().sum() for i, result in enumerate(reals(results)))


def gradients(module, results, *inputs, **options):
    wanted = [tensor for tensor in (*reals(inputs), *module.parameters()) if tensor.requires_grad]
    return torch.autograd.grad(total(results), wanted, allow_unused=True, **options)


def assert_alike(module, use, moves=True):
    """`use(module)` gives the same with and without us, and draws the same random numbers."""
    fast, found = ht.accelerate(copy.deepcopy(module)), []
    for twin in fast, module:
        torch.manual_seed(1)
        found.append((use(twin), torch.rand(())))
    torch.testing.assert_close(*found)
    assert bool(ht.report(fast)[0].moved) == moves, ht.report(fast)
    return found


def assert_same(module, *inputs):
    def use(twin):
        with torch.no_grad():
            inferred = reals(twin(*inputs))
        results = reals(twin(*inputs))
        found = gradients(twin, results, inputs)
        return inferred, results, found, [strides(tensor) for tensor in (*inferred, *results, found[0])]

    assert_alike(module, use)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("options", [{}, DEEP, DEEP | {"dropout": 0.4}], ids=["plain", "deep", "dropout"])
@pytest.mark.parametrize("kind", LAYERS)
def test_layers(kind, options, bias):
    module = make(kind, bias=bias, **options)
    assert_same(module, sequence(module, 5, 4))
    assert_same(module, sequence(module, 1, 4), states(module, 4))
    assert_same(module, normal(6, 3), states(module))
    for lengths in [6, 4, 4, 1], [2, 6, 1, 5], [6] * 4:
        packed = pack_padded_sequence(normal(6, 4, 3), lengths, enforce_sorted=lengths[0] == 6)
        assert_same(module, packed._replace(data=packed.data.detach().requires_grad_()), states(module, 4))


@pytest.mark.parametrize("kind", LAYERS)
def test_directions_side_by_side_give_the_bits_of_one_thread(kind, monkeypatch):
    planned = []
    monkeypatch.setattr(passes, "side_by_side", lambda *args: planned.append(side_by_side(*args)))
    monkeypatch.setattr(launcher, "THREAD_WORK", 1)
    module, results = make(kind, **DEEP), []
    x = sequence(module, 11, 3)
    for threads in 1, 2:
        torch.set_num_threads(threads)
        results.append(reals(ht.accelerate(copy.deepcopy(module))(x)))
    assert len(planned) == DEEP["num_layers"]
    assert all(map(torch.equal, *results))
    assert_same(module, x, states(module, 3))
    assert_same(module, pack_padded_sequence(normal(9, 3, 3), [9, 8, 2]))


def test_an_lstm_in_float32_has_the_strides_and_the_dropout_of_onednn():
    assert_same(make("lstm", dtype=torch.float32, dropout=0.4, **DEEP), torch.randn(4, 5, 3))


@pytest.mark.parametrize("kind", CELLS)
def test_cells(kind):
    for bias in True, False:
        module = make(kind, bias=bias)
        assert_same(module, normal(4, 3), states(module, 4))
        assert_same(module, normal(3, 4).T)
        assert_same(module, normal(3), states(module))
    module = make(kind)
    module.bias_ih = None
    assert_same(module, normal(4, 3))


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_pytorchs_samples(info):
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True)
    for sample in samples[:: 1 + len(samples) // 24 * 2]:  # an odd stride, since their options come in pairs
        made, given = sample.constructor_input, sample.forward_input
        assert_same(info.module_cls(*made.args, **made.kwargs).double(), *given.args, *given.kwargs.values())


@pytest.mark.parametrize("info", [info for info in INFOS if info.module_error_inputs_func], ids=lambda info: info.name)
def test_pytorchs_samples_of_mistakes(info):
    for case in info.module_error_inputs_func(info, "cpu", torch.float64, requires_grad=False, training=True):
        made, given = case.module_error_input.constructor_input, case.module_error_input.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            ht.accelerate(info.module_cls(*made.args, **made.kwargs))(*given.args, **given.kwargs)


class Zoneout(nn.GRUCell):
    def forward(self, x, h):
        return (h + super().forward(x, h)) / 2


def test_a_subclass_with_a_forward_of_its_own_moves():
    assert_same(Zoneout(3, 5, dtype=torch.float64), normal(2, 3), normal(2, 5))


@pytest.mark.filterwarnings("ignore")  # those of `export`
@pytest.mark.parametrize("kind", ["lstm", "gru cell"])
def test_enable_moves_a_module_that_was_not_accelerated(kind):
    module = make(kind)
    expected = module(x := sequence(module))
    ht.enable()
    try:
        found = module(x)
        with torch.inference_mode():
            torch.testing.assert_close(module(x), expected)
        torch.testing.assert_close(torch.export.export(module, (x,)).run_decompositions().module()(x), expected)
    finally:
        ht.disable()
    torch.testing.assert_close((found, gradients(module, found, x)), (expected, gradients(module, expected, x)))
    assert ["Hotloop" in reals(y)[0].grad_fn.name() for y in (found, module(x))] == [True, False]


def test_pytorch_keeps_the_shapes_at_which_it_is_faster(monkeypatch):
    monkeypatch.undo()
    assert_alike(make("rnn cell"), lambda twin: twin(normal(1, 3)), moves=False)
    assert_alike(make("gru cell"), lambda twin: twin(normal(4, 3)))
    for steps in 2, 30:
        packed = pack_padded_sequence(normal(steps, 2, 3), [steps, 1])
        assert_alike(make("tanh"), lambda twin, packed=packed: reals(twin(packed)), moves=steps > 2)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 12, 2, batch_first=True, dropout=0.2), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[1][0][-1])


def test_loss_curves_match_with_an_optimiser_that_was_made_before():
    x = torch.randn(32, 24, 8, dtype=torch.float64)
    assert_same_loss_curves(Reader, x, x[:, -1, :3])


def transformed(module, x):
    def loss(parameters):
        return total(torch.func.functional_call(module, parameters, x))

    return torch.func.grad(loss)(dict(module.named_parameters())), torch.func.jvp(module, (x,), (x,))


def exported(module, x):
    program = torch.export.export(module, (x,))
    return [node.name for node in program.graph.nodes], program.module()(x)


def compiled(module, x):
    torch.compiler.reset()
    return (results := torch.compile(module, backend="aot_eager")(x)), gradients(module, results, x)


def scripted(module, x):
    return torch.jit.script(nn.Sequential(module))(x), torch.jit.trace(module, x)(x)


def quantised(module, x):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(module.float()))
    assert not list(model.parameters())
    return model(x.detach().float())


def counted(module, x):
    with FlopCounterMode(display=False) as counter:
        total(module(x)).backward()
    return counter.get_total_flops()


def reloaded(module, x):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x)


def with_normalised_weights(module, x):
    nn.utils.parametrizations.weight_norm(module, next(module.named_parameters())[0])
    return (results := module(x)), gradients(module, results, x)


def with_a_gradient_that_has_no_memory(module, x):
    return torch.autograd.grad(reals(module(x))[0].sgn().sum(), [x, *module.parameters()])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["gru", "lstm cell"])
@pytest.mark.parametrize(
    "tool",
    [
        *(transformed, exported, compiled, quantised, counted, reloaded),
        pytest.param(scripted, marks=needs_torchscript),
        *(with_normalised_weights, with_a_gradient_that_has_no_memory),
    ],
)
def test_pytorchs_tools(tool, kind):
    x = sequence(make(kind))
    ours, theirs = tree_leaves(tool(ht.accelerate(make(kind)), x)), tree_leaves(tool(make(kind), x))
    for found, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, str):
            assert found == expected
        else:
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("frozen", ["_l0", "_l2", "weight", "bias", "_"])
@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_frozen_parameters_and_unused_results(kind, frozen):
    module = make(kind, **DEEP)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(frozen not in name)
    x = sequence(module).requires_grad_(frozen == "_")
    for part in 0, 1:
        assert_alike(module, lambda twin, part=part: gradients(twin, twin(x)[part], x))


def test_the_gradient_of_any_one_tensor():
    module = make("lstm", num_layers=2)
    x, hx = sequence(module), states(module, 2)

    def use(twin):
        loss = total(twin(x, hx))
        return [torch.autograd.grad(loss, leaf, retain_graph=True) for leaf in (x, *hx, *twin.parameters())]

    assert_alike(module, use)


@pytest.mark.parametrize("kind", ["lstm", "gru", "gru cell"])
def test_a_decoder_in_training_follows_its_changing_weights(kind):
    def use(twin):
        optimizer, losses = torch.optim.SGD(twin.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            state, loss = None, 0
            for _ in range(4):
                results = twin(sequence(twin, 1), state)
                state, loss = results if kind in CELLS else results[1], loss + total(results)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return losses

    assert_alike(make(kind), use)


def residual(module):
    x = sequence(module)
    y = x * 2
    y += reals(module(y))[0]
    return gradients(module, y, x)


def changed_results(module):
    results = reals(module(x := sequence(module)))
    return gradients(module, [result.mul_(2).relu_() for result in results], x)


def detached_results(module):
    return [result.detach_() for result in reals(module(sequence(module)))]


def changed_bias(module):
    results = module(x := sequence(module))
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "bias" in name:
                parameter += 1
    return gradients(module, results, x)


def changed_inputs_of_a_frozen_layer(module):
    leaves = sequence(module), states(module.requires_grad_(False), 2)
    x, hx = (leaf * 2 for leaf in leaves)
    results = module(x, hx)
    x.zero_(), hx.zero_()
    return gradients(module, results, leaves)


def update_before_the_backward_pass(module):
    results = module(sequence(module, 1).detach())
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 1
    return gradients(module, results)


def state_detached_before_a_penalty(module):
    x, hx = sequence(module), states(module, 2) * 2
    results = module(x, hx)
    hx.detach_()
    return gradients(module, gradients(module, results, x, create_graph=True))


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("gru", residual),
        ("lstm", residual),
        *(("gru", use) for use in (changed_results, detached_results, changed_bias, state_detached_before_a_penalty)),
        *((kind, changed_inputs_of_a_frozen_layer) for kind in ("gru", "gru cell")),
        *((kind, update_before_the_backward_pass) for kind in ("gru", "lstm cell")),
        ("lstm cell", detached_results),
    ],
)
def test_what_pytorch_allows_in_place(kind, use):
    assert_alike(make(kind, 5, **{} if kind in CELLS else {"batch_first": True}), use)


def test_an_input_that_is_changed_before_the_backward_pass_is_noticed():
    module, x = ht.accelerate(make("gru")), normal(4, 2, 3) * 2
    y = module(x)[0]
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", [*LAYERS, *CELLS, "packed"])
def test_second_derivatives_and_batched_gradients(kind):
    module = make("lstm" if kind == "packed" else kind, **{} if kind in CELLS else DEEP | {"num_layers": 2})
    x, hx = sequence(module), states(module, 2)

    def run(twin, x):
        return twin(pack_padded_sequence(x, [4, 2], batch_first=True) if kind == "packed" else x, hx)

    assert_alike(module, lambda twin: gradients(twin, gradients(twin, run(twin, x), x, hx, create_graph=True), x, hx))
    if kind != "packed":  # whose batched gradients PyTorch lacks
        jacobian = torch.autograd.functional.jacobian
        assert_alike(module, lambda twin: jacobian(lambda x: reals(run(twin, x))[0], x, vectorize=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(reentrant):
    def use(twin):
        total(checkpoint(twin, x := sequence(twin), use_reentrant=reentrant)).backward()
        return twin(x), x.grad, [parameter.grad for parameter in twin.parameters()]

    assert_alike(make("gru", dropout=0.3, **DEEP), use)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, h, p: torch.gru(x, h[:, :1].expand(1, 3, 5), p, True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.gru(x, h, p[:3], True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.gru(x, h, p, True, 2, 0.5, True, False, False),
        lambda x, h, p: torch.gru(x[..., :2], h, p, True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.gru(x, h.float(), p, True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.gru(x[:0], h, p, True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.gru(x.flatten(0, 1), torch.tensor([2] * 5), h, p, True, 1, 0.0, False, False),
        lambda x, h, p: torch.lstm(x, [h], p, True, 1, 0.0, False, False, False),
        lambda x, h, p: torch.lstm_cell(x[0], [h[0]], *p),
        lambda x, h, p: torch.gru_cell(x[0], h[0, :1], *p),
        lambda x, h, p: torch.gru_cell(x[0], h[0], p[0], p[1][0]),
        lambda x, h, p: torch.gru_cell(x[0], h[0], *p[:3], p[3][:4]),
    ],
)
def test_a_mistake_gets_pytorchs_error(call):
    arguments = normal(4, 2, 3), normal(1, 2, 5), list(make("gru").parameters())
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        call(*arguments)
    with ht.enabled(), pytest.raises(theirs.type) as ours:
        call(*arguments)
    assert str(ours.value) == str(theirs.value)


def test_what_our_kernels_lack_runs_on_pytorchs():
    complex_layer = make("gru", dtype=torch.complex64)
    assert_alike(complex_layer, lambda twin: twin(torch.randn(2, 2, 3, dtype=torch.complex64))[0].real, moves=False)
    assert_alike(make("gru"), lambda twin: twin(normal(2, 0, 3)), moves=False)
    uneven = pack_padded_sequence(normal(99, 99, 3), [99] + [1] * 98)
    assert_alike(make("gru"), lambda twin: reals(twin(uneven)), moves=False)


def bent(x):
    return x / (1 + m.exp(-x))


@pytest.mark.parametrize("masked", ["carry", "reset"])
@pytest.mark.parametrize("kind", [*KINDS, "activations"])
def test_our_functions_take_their_kernels_options_and_have_composites(kind, masked, monkeypatch):
    rng = np.random.default_rng(0)
    options = {"mask": random_mask(rng, 3, 4), "masked": masked, "reverse": masked == "reset"}
    options |= {"activation": bent, "gate_activation": "softsign"} if kind == "activations" else {}
    problem = Problem("gru" if kind == "activations" else kind, rng, np.float64, 3, 4, 2, 5, "row-major", **options)
    problem.arrays["x"][~options["mask"]] = np.nan
    expected, options = problem.run(), problem.options | {"mask": torch.tensor(options["mask"])}
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in problem.arrays.items()}
    upstream = [*map(torch.tensor, problem.upstream.values())]
    for is_composite in False, True:
        if is_composite:
            monkeypatch.setattr(sequences, "operator", sequences.operator.composite)
        results = getattr(ht, problem.function)(**tensors, **options)
        found = *results, *torch.autograd.grad(results, list(tensors.values()), upstream)
        torch.testing.assert_close(found, tuple(map(torch.tensor, expected)))


@pytest.mark.parametrize("kind", ["projected", "layer-norm"])
def test_our_functions_compile_with_their_options(kind):
    problem = Problem(kind, np.random.default_rng(1), np.float32, 3, 4, 2, 5, "row-major", masked="reset")
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in problem.arrays.items()}
    function = getattr(ht, problem.function)
    torch.compiler.reset()
    compiled = torch.compile(lambda: function(**tensors, **problem.options), fullgraph=True, backend="aot_eager")
    found = [
        (y := f(), torch.autograd.grad(total(y), list(tensors.values())))
        for f in (compiled, lambda: function(**tensors, **problem.options))
    ]
    torch.testing.assert_close(*found)


def test_bad_options_of_our_functions_are_named():
    x, w = normal(2, 3, 5), normal(5, 5)
    for options, message in [
        ({"masked": "skip"}, "masked.*'skip'"),
        ({"activation": "hard"}, "activation.*'hard'"),
        ({"gain": normal(5)}, r"gain must have shape \(2, 5\)"),
        ({"gain": normal(2, 5), "eps": -1}, "eps.*-1"),
        ({"mask": torch.ones(3, 2)}, r"mask must have shape \(2, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            ht.rnn(x, w, w, **options)
