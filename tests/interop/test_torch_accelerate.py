"""`accelerate`, `enabled` and `enable`: what moves onto our kernels, and that a model gives what it gave before."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torch_twins import assert_same, assert_same_loss_curves, at_any_size, is_ours, network, normal, run, twins  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import accelerate, report, restore

pytestmark = pytest.mark.usefixtures("at_any_size")
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def forms(module, shape):
    """The module and an input, in each dtype and memory format."""
    for dtype in torch.float32, torch.float64:
        x, last = normal(*shape, dtype=dtype), FORMATS.get(len(shape))
        yield module.to(dtype), x
        yield module, x.movedim(1, -1).contiguous().movedim(-1, 1)
        if last:
            yield copy.deepcopy(module).to(memory_format=last), x


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank, mode):
    kind, sides = getattr(nn, f"Conv{rank}d"), (7, 6, 5)[:rank]
    for options in {"padding": "same", "bias": False}, {"padding": 2, "stride": 2, "dilation": 2, "groups": 2}:
        module = kind(4, 6, (2, 3, 1)[:rank], padding_mode=mode, **options)
        assert_same(module, normal(4, *sides))
        for variant, x in forms(module, (2, 4, *sides)):
            assert_same(variant, x)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolutions(rank):
    module, sides = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, 2, 1, groups=2), (4, 3, 2)[:rank]
    assert_same(module, normal(4, *sides), output_size=[2 * side for side in sides])
    for variant, x in forms(module, (2, 4, *sides)):
        assert_same(variant, x)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_huber_loss(reduction):
    assert_same(nn.HuberLoss(reduction, 0.5), normal(5, 7), normal(5, 7))


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
@pytest.mark.parametrize("shape", [(64, 16), (8, 16, 20), (4, 16, 10, 15), (2, 16, 6, 5, 4)])
def test_batch_norm(shape, options):
    for module, x in forms(getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(16, **options), shape):
        assert_same(module, x)
    if len(shape) == 4:
        assert_same(module, x.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1))


@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(rank, kind):
    for module, x in forms(getattr(nn, f"{kind}Pool{rank}d")(3, 2, 1, ceil_mode=True), (2, 16, 8, 9, 10)[: 2 + rank]):
        if rank > 1 or x.is_contiguous():
            assert_same(module, x)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(5, 12), (3, 12, 7), (2, 12, 5, 6)])
def test_group_norm(shape, affine):
    for module, x in forms(nn.GroupNorm(3, 12, affine=affine), shape):
        assert_same(module, x, moved=x.ndim > 3 or x.is_contiguous())


def test_a_residual_in_place_round_group_norm_of_a_transposed_sequence():
    def gradient(module):
        x = (2 * leaf).transpose(1, 2)
        x += module(x)
        return torch.autograd.grad(x.sin().sum(), leaf)

    leaf = normal(2, 5, 12)
    try:
        gradient(nn.GroupNorm(3, 12))
    except RuntimeError:
        pytest.skip("this PyTorch saves no copy of the input, and so refuses that by itself")
    torch.testing.assert_close(*map(gradient, twins(nn.GroupNorm(3, 12))))


@pytest.mark.parametrize(
    ("module", "small", "large"),
    [
        (nn.Conv2d(16, 16, 3), (1, 16, 4, 4), (2, 16, 64, 64)),
        (nn.BatchNorm2d(16, dtype=torch.float64), (4, 16, 8, 8), (4, 16, 128, 128)),
        (nn.GroupNorm(4, 16, dtype=torch.float64), (4, 16, 8, 8), (8, 16, 128, 128)),
        (nn.MaxPool2d(2), (4, 16, 8, 8), (4, 16, 128, 128)),
    ],
    ids=["conv", "batch norm", "group norm", "pool"],
)
def test_the_shape_of_each_call_decides(module, small, large, monkeypatch):
    monkeypatch.undo()
    fast, dtype = accelerate(copy.deepcopy(module)), next(module.parameters(), torch.ones(())).dtype
    for shape in small, small, large, small, large:
        torch.testing.assert_close(y := fast(x := normal(*shape, dtype=dtype)), module(x), rtol=1e-4, atol=1e-4)
        assert is_ours(y) == report(fast)[0].moved == (shape is large)
        assert ("as fast" in str(report(fast))) == (shape is small)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class Functional(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.weight, self.inner = nn.Parameter(torch.randn(3, 3, 2, 2)), inner

    def forward(self, x):
        return F.conv2d(x if self.inner is None else self.inner(x), self.weight)


@pytest.mark.parametrize("make", [partial(Standardised, 3, 4, 2), Functional], ids=["subclass", "function"])
def test_a_convolution_that_is_called_as_a_function_moves(make):
    assert_same(make(), normal(2, 3, 5, 5))


def test_a_later_patch_of_a_module_or_its_class_runs(monkeypatch):
    module, x = accelerate(nn.Conv1d(3, 4, 2)), normal(2, 3, 5)
    before = module(x)
    module._conv_forward = lambda x, w, bias: F.conv1d(x, 2 * w, 2 * bias)
    torch.testing.assert_close(module(x), 2 * before)
    monkeypatch.setattr(nn.Conv1d, "forward", lambda self, x: F.conv1d(x, -self.weight, -self.bias))
    torch.testing.assert_close(module(x), -before)
    assert is_ours(module(x))


def test_a_model_that_was_not_accelerated_is_left_alone_even_inside_one_that_was():
    other, x, seen = nn.Conv2d(3, 3, 1), normal(2, 3, 5, 5), []
    model = accelerate(Functional(lambda x: seen.append(other(x)) or seen[-1]))
    assert is_ours(model(x))
    assert not any(map(is_ours, [*seen, other(x), F.conv2d(x, other.weight)]))
    assert report(other)[0].reason == "it has not been accelerated"


def test_an_error_in_a_model_leaves_nothing_switched_on():
    module, x = accelerate(nn.Conv1d(3, 4, 2)), normal(2, 3, 5)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        module(x[:, :2])
    assert not is_ours(F.conv1d(x, module.weight))


@pytest.mark.parametrize("how", ["module", "name", "class", "list"])
def test_excluded_modules_stay_on_pytorch_with_their_parts(how):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), Functional(nn.Conv2d(3, 3, 1)))
    accelerate(model, exclude={"module": model[1], "name": "1", "class": Functional, "list": ["1"]}[how])
    with ht.enabled():
        assert not is_ours(model(x := normal(2, 3, 5, 5)))
    assert [(entry.moved, entry.reason) for entry in report(model)] == [(True, None), (False, "it is excluded")]
    assert is_ours(accelerate(model)(x))


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [(["0", "head"], ValueError, "'head'"), (nn.ReLU(), ValueError, "a ReLU that is no part"), (3, TypeError, "got 3")],
)
def test_a_bad_exclusion_is_refused_before_any_change(exclude, error, message):
    with pytest.raises(error, match=f"exclude must.*{message}"):
        accelerate(model := nn.Sequential(nn.Conv1d(3, 4, 2)), exclude=exclude)
    assert not is_ours(model(normal(2, 3, 5)))


def convolves_on_ours():
    return is_ours(F.conv1d(normal(2, 3, 5), normal(4, 3, 2)))


def test_enabled_moves_all_code_of_its_thread_and_nests():
    model, x = network(), normal(2, 3, 8, 8)
    with ht.enabled(), ThreadPoolExecutor(1) as pool:
        with ht.enabled():
            ours = run(model, x)
        assert convolves_on_ours()
        assert is_ours(model[0](x))
        assert not pool.submit(convolves_on_ours).result()
    assert not convolves_on_ours()
    assert ht.enabled()(convolves_on_ours)()
    torch.testing.assert_close(ours, run(model, x), rtol=1e-4, atol=1e-4)


def test_blocks_of_asynchronous_tasks_may_end_in_any_order():
    first, second = ht.enabled(), ht.enabled()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = convolves_on_ours()
    second.__exit__(None, None, None)
    assert between
    assert not convolves_on_ours()


def test_enable_moves_all_threads_until_disable_gives_back_the_same_bits():
    model, x = network(), normal(2, 3, 8, 8)
    before = run(model, x)
    for _ in range(2):
        ht.enable()
        try:
            ht.enable()
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(convolves_on_ours).result()
            torch.testing.assert_close(run(model, x), before, rtol=1e-4, atol=1e-4)
            with torch.inference_mode():
                torch.testing.assert_close(model(x), before[0][0], rtol=1e-4, atol=1e-4)
            assert not is_ours(accelerate(nn.Conv2d(3, 3, 1), exclude=nn.Conv2d)(x))
        finally:
            ht.disable()
        assert not convolves_on_ours()
        torch.testing.assert_close(run(model, x), before, rtol=0, atol=0)
    ht.disable()


def test_one_model_runs_in_several_threads():
    (fast, plain), inputs = twins(network().eval()), [normal(2, 3, 8, 8) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(fast, inputs)], [*map(plain, inputs)], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(nn.MaxPool1d, 2, return_indices=True), "no operator"),
        (partial(nn.AvgPool2d, 1, divisor_override=3), "divisor_override"),
        (partial(nn.Linear, 5, 2), "as fast"),
        (nn.Tanh, "no kernel"),
    ],
)
def test_what_is_not_supported_stays_on_pytorch_and_the_report_says_why(make, reason):
    module, x = make(), normal(2, 3, 5)
    assert_same(module, x, moved=False)
    accelerate(module)(x)
    assert reason in str(report(module))


def test_a_report_tells_of_the_last_call_or_else_of_what_can_move():
    (fast, plain), x = twins(nn.Conv1d(3, 4, 2)), normal(2, 3, 5)
    assert str(report(fast)).endswith("1 of 1 modules can run on hotloop's kernels. Call the model to see which do.")
    with forward_ad.dual_level():
        assert torch.equal(fast(x), plain(x))
    assert "forward-mode" in report(fast)[0].reason
    assert fast(x[:0]).shape == (0, 4, 4)
    assert "empty" in report(fast)[0].reason
    fast(x)
    assert str(report(fast)) == "(model)  Conv1d  hotloop\n1 of 1 modules ran on hotloop's kernels"


def test_gradients_that_have_no_memory():
    module, x = accelerate(nn.Conv1d(3, 4, 2)), normal(2, 3, 5)
    module(x).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *module.parameters()))


def test_what_may_change_in_place_before_the_backward_pass_is_as_in_pytorch():
    gradients, x = [], normal(2, 3, 5)
    for module in twins(nn.Conv1d(3, 4, 2)):
        loss = module(x).relu_().sum()
        module.bias.detach().add_(1)
        gradients.append(torch.autograd.grad(loss, [x, *module.parameters()], retain_graph=True))
        module.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    torch.testing.assert_close(*gradients)


def test_odd_options_and_mistakes_go_to_pytorch():
    assert_same(nn.Conv2d(3, 4, 2, stride=(2,)), normal(2, 3, 5, 5))
    for module, message in (nn.Conv1d(3, 4, 2, 0), "stride"), (nn.Conv1d(3, 4, 2, dtype=torch.bfloat16), "type"):
        with pytest.raises(RuntimeError, match=message):
            accelerate(module)(normal(2, 3, 5))


def test_a_lazy_module_moves_in_its_first_call():
    model = accelerate(nn.Sequential(nn.LazyConv1d(4, 2)))
    assert is_ours(model(normal(2, 3, 5)))
    assert report(model)[0].moved


def test_the_model_stays_the_same_object_and_can_be_restored():
    model, x, calls = network().eval(), normal(2, 3, 8, 8), []
    parameters, keys, text, before = list(model.parameters()), list(model.state_dict()), repr(model), model(x)
    model[0].register_forward_hook(lambda *_: calls.append("forward"))
    model[0].register_full_backward_hook(lambda *_: calls.append("backward"))
    assert accelerate(accelerate(model)) is model
    model(x).sum().backward()
    assert calls == ["forward", "backward"]
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert type(model[0]) is nn.Conv2d
    assert is_ours(model[5](normal(1, 16, 4)))
    assert restore(model) is model
    assert not is_ours(model[5](normal(1, 16, 4)))
    assert torch.equal(model(x), before)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got list"):
        accelerate([model])


def test_copies_have_their_own_weights_and_stay_accelerated():
    fast, x = accelerate(nn.Conv1d(3, 4, 2)), normal(2, 3, 5)
    torch.save(fast, file := io.BytesIO())
    expected, shallow = fast(x), copy.copy(fast)
    shallow._parameters = dict(fast._parameters)
    copies = shallow, copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    fast.weight = nn.Parameter(torch.zeros(4, 3, 2))
    for duplicate in copies:
        torch.testing.assert_close(y := duplicate(x), expected)
        assert is_ours(y)


@pytest.mark.parametrize("first", [True, False])
def test_parametrized_weights(first):
    module, x = nn.Conv1d(3, 4, 2), normal(2, 3, 5)
    expected = module(x)
    module = (
        accelerate(parametrizations.weight_norm(module)) if first else parametrizations.weight_norm(accelerate(module))
    )
    assert is_ours(module(x))
    torch.testing.assert_close(module(x), expected)
    assert type(parametrize.remove_parametrizations(restore(module), "weight")) is nn.Conv1d


def test_loss_curves_match_with_an_optimiser_that_was_made_before():
    x = torch.randn(32, 3, 8, 8, dtype=torch.float64)
    assert_same_loss_curves(network, x, x[:, :, -1, 0])


@pytest.mark.slow
def test_loader_workers_and_distributed_training(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import copy, torch, torch.distributed as dist
from torch import nn
from hotloop.interop.torch import accelerate

def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(32, 32, 3), nn.GRU(1998, 4)), torch.randn(4, 32, 2000)

class Features(torch.utils.data.Dataset):
    def __init__(self, conv, x): self.conv, self.x = conv, x
    def __len__(self): return len(self.x)
    def __getitem__(self, i): return self.conv(self.x[i]).detach()

def rank(i):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=i, world_size=2)
    plain, x = model()
    plain[1].batch_first = True
    fast = nn.parallel.DistributedDataParallel(accelerate(copy.deepcopy(plain)))
    for _ in range(2):
        fast(x[2 * i : 2 * i + 2])[0].mean().backward()
        plain(x)[0].mean().backward()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (fast, plain)))
    dist.destroy_process_group()

if __name__ == "__main__":
    (conv, _), x = model()
    expected = accelerate(conv)(x)
    for method in "fork", "spawn":
        loader = torch.utils.data.DataLoader(Features(conv, x), 4, num_workers=1, multiprocessing_context=method)
        torch.testing.assert_close(next(iter(loader)), expected)
    torch.multiprocessing.spawn(rank, nprocs=2)
""")
    run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')", env={"GLOO_SOCKET_IFNAME": "lo"})
