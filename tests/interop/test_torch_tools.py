"""PyTorch's tools, and Keras, work on an accelerated model as they do on a plain one."""

import contextlib
import copy
import functools
import io

import pytest
import torch
from support import run_python
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import at_any_size, is_ours, needs_torchscript, network, normal, run, twins  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import registration

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("at_any_size")]


@pytest.fixture
def passes(monkeypatch):
    """The forward and backward passes that run on our kernels."""
    seen, execute = [], registration.execute

    def spy(allocate, *args):
        seen.append(f"{allocate.__self__.name}{allocate.__name__.removeprefix('_allocate')}")
        return execute(allocate, *args)

    monkeypatch.setattr(registration, "execute", spy)
    return seen


@contextlib.contextmanager
def enabled_everywhere():
    ht.enable()
    try:
        yield
    finally:
        ht.disable()


def assert_twins_agree(use, model=None):
    """`use(model, x)` gives the same without us, and in each way of using us."""
    x, (fast, plain), results = normal(2, 3, 8, 8, dtype=torch.float64), twins((model or network()).double()), []
    alone = contextlib.nullcontext
    for twin, scope in (plain, alone), (fast, alone), (plain, ht.enabled), (plain, enabled_everywhere):
        torch.manual_seed(1)
        with scope():
            results.append(use(copy.deepcopy(twin), x.detach().requires_grad_()))
        torch.testing.assert_close(results[-1], results[0], rtol=1e-9, atol=1e-9)


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return penalty, torch.autograd.grad(penalty, [*model.parameters()])


def test_a_gradient_penalty_keeps_all_passes_of_a_convolution_on_our_kernels():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.ConvTranspose2d(4, 2, 2, 2))
    assert_twins_agree(gradient_penalty, model)
    assert_twins_agree(gradient_penalty)
    with torch.profiler.profile() as profile:
        gradient_penalty(ht.accelerate(model), normal(2, 3, 8, 8, dtype=torch.float64))
    assert not [event.name for event in profile.events() if "_conv" in event.name and "aten::" in event.name]


def per_sample_gradients(model, x):
    def loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).sin().sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x.detach().cos())
        return tuple(torch.autograd.forward_ad.unpack_dual(model(dual)))


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
    "vmap": lambda model, x: torch.func.vmap(model)(torch.stack([x, -x])),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "hessian": lambda model, x: torch.func.hessian(lambda scale: model(scale * x).sin().sum())(x[0, 0, 0]),
    "per-sample gradients": per_sample_gradients,
    "forward mode": forward_mode,
    "batched gradients": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_twins_agree(TRANSFORMS[name], network().eval())


def test_a_transform_runs_convolutions_on_our_kernels(passes):
    TRANSFORMS["grad"](ht.accelerate(nn.Conv2d(3, 4, 3)), normal(2, 3, 8, 8))
    assert passes == ["conv", "conv_gradients"]


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.body, self.reentrant = network()[:4], reentrant

    def _part(self, x):
        return nn.functional.group_norm(nn.functional.conv2d(self.body(x), self.body[0].weight.transpose(0, 1)), 1)

    def forward(self, x):
        return checkpoint(self._part, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints(reentrant):
    def gradients(model, x):
        model(x).sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_twins_agree(gradients, Checkpointed(reentrant))
    with ht.enabled():  # the backward pass, which runs the forward pass again, is outside
        y = (model := Checkpointed(reentrant))(normal(2, 3, 8, 8))
    y.sum().backward()
    assert model.body[0].weight.grad.isfinite().all()


def test_a_checkpoint_that_is_selective_or_whose_backward_pass_is_counted():
    def gradients(model, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
        checkpoint(model, x, use_reentrant=False, context_fn=contexts).sin().sum().backward()
        loss = checkpoint(model, x, use_reentrant=False).cos().sum()
        with FlopCounterMode(display=False):
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_twins_agree(gradients)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_parameters_may_be_frozen_before_a_backward_pass_with_a_graph():
    def gradient(model, x):
        loss = model(x).sin().sum()
        model.requires_grad_(False)
        loss.backward(create_graph=True)
        return x.grad

    assert_twins_agree(gradient)


def test_flops_are_counted():
    def count(model, x):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        assert counter.get_total_flops()
        return counter.get_total_flops()

    assert_twins_agree(count)


@pytest.mark.filterwarnings("ignore")
def test_fusing_and_quantising():
    x, results = torch.randn(4, 3, 8, 8), []
    for model in twins(nn.Sequential(quantization.QuantStub(), *network()[:4], quantization.DeQuantStub()).eval()):
        model.qconfig = quantization.default_qconfig
        model = quantization.prepare(quantization.fuse_modules(model, ["1", "2", "3"]))
        model(x)
        model = quantization.convert(model)
        assert model[1]._get_name() == "QuantizedConvReLU2d"
        results.append(model(x))
    torch.testing.assert_close(*results, rtol=0, atol=1.01 * model[1].scale)  # one level


def scripted(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "script": scripted,
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs_torchscript) if name in ("script", "trace") else name for name in CAPTURES]
)
def test_a_captured_graph_holds_only_pytorchs_operators(name):
    def results(model, x):
        with torch.no_grad():
            model(x := x.detach())
            captured = CAPTURES[name](model, x)
        assert "hotloop" not in str(getattr(captured, "inlined_graph", captured.graph)).lower()
        return captured(-x)

    assert_twins_agree(results, network().eval())


def test_an_exported_graph_is_taken_apart_into_the_same_operators():
    def operators():
        exported = torch.export.export(network().eval(), (torch.randn(2, 3, 8, 8),))
        return [str(node.target) for node in exported.run_decompositions().graph.nodes]

    with enabled_everywhere():
        ours = operators()
    assert ours == operators()


def test_enable_moves_all_kinds_of_operator_in_inference_mode(passes):
    with enabled_everywhere(), torch.inference_mode():
        network()(torch.randn(2, 3, 8, 8))
    assert passes == ["conv", "batch_norm", "pool", "conv", "group_norm"]


class Doubled(nn.Conv2d):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Outer(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


@pytest.mark.parametrize("how", ["outside", "inside", "in place", "enabled", "enable"])
def test_a_compiled_model_is_one_graph_whose_convolutions_move(how, passes, request):
    plain, x = Outer(Doubled(3, 3, 1), network()), normal(2, 3, 8, 8)
    expected, model = run(copy.deepcopy(plain), x), plain
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    if how == "in place":
        ht.accelerate(model).compile(**options)
    else:
        model = torch.compile(ht.accelerate(plain) if how == "inside" else plain, **options)
    if how == "outside":
        ht.accelerate(model)
    if how == "enable":
        request.addfinalizer(ht.disable)
        ht.enable()
    call = ht.enabled()(run) if how == "enabled" else run
    torch.testing.assert_close(call(model, x), expected, rtol=1e-4, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        passes.clear()
        call(model, x)
    assert (passes.count("conv"), passes.count("conv_gradients")) == (3, 3)


def test_a_compiled_model_with_an_excluded_part_stays_on_pytorch(passes):
    model = ht.accelerate(Outer(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), exclude="1")
    torch.compiler.reset()
    for _ in range(2):
        run(torch.compile(model, backend="aot_eager"), normal(2, 3, 8, 8))
    assert not passes


def test_inductor_gets_the_strides_that_it_expects(passes):
    (fast, plain), x = twins(nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3))), normal(2, 8, 8, 8)
    torch.compiler.reset()
    run(compiled := torch.compile(fast), x)  # in this call PyTorch watches all operators, so none moves
    passes.clear()
    torch.testing.assert_close(run(compiled, x), run(plain, x), rtol=1e-4, atol=1e-4)
    assert passes.count("conv") == 2


def test_a_transformer_keeps_its_fast_path():
    layer = ht.accelerate(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval())
    with torch.no_grad(), torch.profiler.profile() as profile:
        layer(torch.randn(2, 3, 8))
    assert "aten::_transformer_encoder_layer_fwd" in [event.name for event in profile.events()]


def test_keras_trains_to_the_same_losses(tmp_path):
    code = """
    import contextlib, keras, numpy as np, torch
    from keras import layers
    from hotloop.interop import torch as ht

    x, histories = np.random.default_rng(0).standard_normal((32, 12, 12, 3), "f4"), []
    for scope in ht.enabled, contextlib.nullcontext:
        keras.utils.set_random_seed(0)
        convolutions = layers.Conv2D(8, 3, 2, "same", activation="tanh"), layers.DepthwiseConv2D(3, padding="same")
        model = keras.Sequential([keras.Input(x.shape[1:]), *convolutions, layers.Conv2DTranspose(3, 2, 2)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        with scope(), torch.profiler.profile() as profile:
            histories.append(model.fit(x, x, 8, 3, verbose=0, shuffle=False).history["loss"])
        ours = sum(event.name == "HotloopConvBackward" for event in profile.events())
        assert ours == (3 * 4 * 3 if scope is ht.enabled else 0), ours
    assert histories[0][-1] < histories[0][0]
    np.testing.assert_allclose(*histories, rtol=1e-5)
    """
    run_python(code, env={"KERAS_BACKEND": "torch", "KERAS_HOME": tmp_path})
