"""`accelerate`: a model gives what it gave before."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from hotloop.interop.torch import accelerate, acceleration, report, restore

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(module, *inputs, **options):
    """Its results and all gradients."""
    torch.manual_seed(1)
    results = [t for t in tree_leaves(module(*inputs, **options)) if t is not None and t.is_floating_point()]
    leaves = [t for t in (*tree_leaves(inputs), *module.parameters()) if t is not None and t.requires_grad]
    return results, torch.autograd.grad(sum(t.sin().sum() for t in results), leaves)


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_same(module, *inputs, moved=True, **options):
    fast = accelerate(copy.deepcopy(module))
    ours, theirs = run(fast, *inputs, **options), run(module, *inputs, **options)
    assert report(fast)[0].moved == moved, report(fast)
    tolerance = 1e-11 if ours[0][0].dtype == torch.float64 else 2e-4
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(fast.state_dict(), module.state_dict())
    assert [*map(strides, ours[0])] == [*map(strides, theirs[0])]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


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


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("options", [{}, {"num_layers": 3, "bidirectional": True, "batch_first": True, "dropout": 0.4}])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
def test_recurrent_layers(kind, options, bias):
    module, real = kind(3, 5, bias=bias, **options).double(), partial(normal, dtype=torch.float64)

    def states(*batch):
        made = [real(6 if options else 1, *batch, 5) for _ in "hc"]
        return tuple(made) if kind is nn.LSTM else made[0]

    assert_same(module, real(4, 4, 3))
    assert_same(module, real(4, 4, 3), states(4))
    assert_same(module, real(6, 3), states())
    module.eval()
    for lengths in [6, 4, 4, 1], [2, 6, 1, 5]:
        packed = pack_padded_sequence(real(6, 4, 3), lengths, enforce_sorted=lengths[0] == 6)
        assert_same(module, packed._replace(data=packed.data.detach().requires_grad_()), states(4))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_huber_loss(reduction):
    assert_same(nn.HuberLoss(reduction, 0.5), normal(5, 7), normal(5, 7))


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(acceleration, "is_faster", lambda module, _: module.training)


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}])
@pytest.mark.parametrize("shape", [(64, 16), (8, 16, 20), (4, 16, 10, 15), (2, 16, 6, 5, 4)])
def test_batch_norm(shape, options):
    for module, x in forms(getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(16, **options), shape):
        assert_same(module, x)
    if len(shape) == 4:
        assert_same(module, x.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1))


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("kind", ["Max", "Avg"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(rank, kind):
    for module, x in forms(getattr(nn, f"{kind}Pool{rank}d")(3, 2, 1, ceil_mode=True), (2, 16, 8, 9, 10)[: 2 + rank]):
        if rank > 1 or x.is_contiguous():
            assert_same(module, x)


@pytest.mark.parametrize("module", [nn.BatchNorm2d(16, dtype=torch.float64), nn.MaxPool2d(2)], ids=["norm", "pool"])
def test_batch_norm_and_pooling_move_for_large_inputs_only(module):
    assert_same(module, normal(4, 16, 128, 128, dtype=torch.float64))
    assert_same(module, normal(4, 16, 8, 8, dtype=torch.float64), moved=False)


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


class Named(nn.Conv1d):
    label = "a subclass that only adds something"


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (partial(nn.Conv1d, 3, 4, 2), torch.bfloat16, "bfloat16 is not supported"),
        (partial(nn.LSTM, 5, 4, proj_size=2), torch.float32, "proj_size"),
        (partial(Doubled, 3, 4, 2), torch.float32, "forward of its own"),
        (partial(nn.MaxPool1d, 2, return_indices=True), torch.float32, "return_indices"),
        (partial(nn.Linear, 5, 2), torch.float32, "as fast"),
        (nn.Tanh, torch.float32, "no kernel"),
    ],
)
def test_what_is_not_supported_stays_on_pytorch_and_the_report_says_why(make, dtype, reason):
    module = make().to(dtype)
    assert_same(module, normal(2, 3, 5, dtype=dtype), moved=False)
    assert reason in str(report(accelerate(module)))


def test_calls_that_are_not_supported_go_to_pytorch():
    module, x = nn.Conv1d(3, 4, 2), normal(2, 3, 5)
    fast = accelerate(copy.deepcopy(module))
    with torch.autocast("cpu"):
        assert torch.equal(fast(x), module(x))
    assert "autocast" in report(fast)[0].reason
    assert fast(x[:0]).shape == (0, 4, 4)
    torch.testing.assert_close(
        *(torch.func.hessian(lambda x, net=net: net(x).sin().sum())(x) for net in (fast, module))
    )
    assert "hotloop" not in str(torch.export.export(fast, (x,)).graph)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        fast(x[:, :2])
    fast(x)
    assert report(fast)[0].moved


@pytest.mark.parametrize("module", [nn.Conv1d(3, 4, 2), nn.GRU(5, 4)], ids=["conv", "gru"])
def test_gradients_that_have_no_memory_or_are_batched(module):
    x = normal(2, 3, 5)
    tree_leaves(accelerate(module)(x))[0].sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *module.parameters()))
    with pytest.raises(RuntimeError, match="no batched gradients"):
        torch.autograd.functional.jacobian(lambda x: tree_leaves(module(x))[0], x, vectorize=True)


def test_odd_options_and_mistakes_go_to_pytorch():
    assert_same(nn.Conv2d(3, 4, 2, stride=(2,)), normal(2, 3, 5, 5), moved=False)
    for module, message in (nn.Conv1d(3, 4, 2, 0), "stride"), (nn.Conv1d(3, 4, 2, dtype=torch.bfloat16), "type"):
        with pytest.raises(RuntimeError, match=message):
            accelerate(module)(normal(2, 3, 5))


def test_a_residual_connection_in_place():
    module, x, gradients = nn.GRU(5, 5, batch_first=True), normal(2, 3, 5), []
    for change in accelerate, restore:
        y = x * 2
        y += change(module)(y)[0]
        gradients.append(torch.autograd.grad(y.sum(), [x, *module.parameters()]))
    torch.testing.assert_close(*gradients)


def test_a_lazy_module_moves_once_it_has_its_shapes():
    model = accelerate(nn.Sequential(nn.LazyConv1d(4, 2)))
    assert "lazy" in report(model)[0].reason
    model(normal(2, 3, 5))
    assert report(accelerate(model))[0].moved


def network():
    parts = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten(2)
    return nn.Sequential(*parts, Named(16, 4, 3), nn.Flatten(), nn.Linear(56, 3))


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
    assert "Hotloop" in model[5](normal(1, 16, 4)).grad_fn.name()
    assert restore(model) is model
    assert (type(model[0]), type(model[5])) == (nn.Conv2d, Named)
    assert torch.equal(model(x), before)
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got list"):
        accelerate([model])


@pytest.mark.parametrize("module", [nn.Conv1d(3, 4, 2), nn.GRU(5, 4)], ids=["conv", "gru"])
def test_copies_have_their_own_weights_and_stay_accelerated(module, tmp_path):
    fast, x = accelerate(module), normal(2, 3, 5)
    torch.save(fast, file := io.BytesIO())
    expected = fast(x)
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(next(fast.parameters()))
    for duplicate in copies:
        torch.testing.assert_close(duplicate(x), expected)
        assert report(duplicate)[0].moved


@pytest.mark.parametrize("first", [True, False])
def test_parametrized_weights(first):
    module, x = nn.Conv1d(3, 4, 2), normal(2, 3, 5)
    expected = module(x)
    module = (
        accelerate(parametrizations.weight_norm(module)) if first else parametrizations.weight_norm(accelerate(module))
    )
    assert "Hotloop" in module(x).grad_fn.name()
    torch.testing.assert_close(module(x), expected)
    assert type(parametrize.remove_parametrizations(restore(module), "weight")) is nn.Conv1d


@pytest.mark.usefixtures("_at_any_size")
def test_an_accelerated_model_compiles_to_one_graph():
    model, x, graphs = network(), normal(2, 3, 8, 8), []
    fast = accelerate(copy.deepcopy(model))
    torch.compiler.reset()
    compiled = torch.compile(fast, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.testing.assert_close(run(compiled, x), run(model, x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    assert graphs[0].count("hotloop.conv") == 2


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 12, 2, batch_first=True, dropout=0.2), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.lstm(x.flatten(1, 2))[1][0][-1])


@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("make", [network, Reader])
def test_loss_curves_match_with_an_optimiser_that_was_made_before(make):
    x, curves = torch.randn(32, 3, 8, 8, dtype=torch.float64), []
    for change in accelerate, restore:
        torch.manual_seed(2)
        model, curve = make().double(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        change(model)
        for _ in range(40):
            optimizer.zero_grad()
            (loss := F.huber_loss(model(x), x[:, :, -1, 0])).backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    assert curves[0][-1] < curves[0][0] / 2
    assert curves[0] == pytest.approx(curves[1], rel=1e-6)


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
    torch.testing.assert_close(*([p.grad for p in own.parameters()] for own in (fast, plain)))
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
