"""`hotloop export`, against the reference."""

import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest
import support
from c_library import Library
from convolutions import assert_each_is_right_by_its_own_size, with_a_hole_and_a_fill_value
from support import ROOT, assert_close, guarded_bytes

from hotloop import _cli, kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cpu.conv import passes, select
from hotloop.kernels.cpu.jit import target

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]
CPU = "x86-64-v3" if target.VECTOR_BITS > 128 and target.IS_X86 else target.NAME


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "lib"
    assert _cli.main(["export", str(folder), "--cpu", CPU]) == 0
    return Library(folder)


def output(*command):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def normal(rng, dtype, *shape, layout="row-major", scale=1.0):
    return support.normal(rng, dtype, *shape, layout=layout, scale=scale)


def some(rng, *arrays):
    return [array if rng.random() < 0.7 else None for array in arrays]


def assert_written(results, expected, dtype, ulps=64):
    for entry, value in zip(results, expected, strict=True):
        if entry is not None:
            assert_close(entry, value, dtype, ulps)


def test_it_needs_only_libc_and_libm_and_shows_only_its_header(lib):
    assert set(re.findall(r"NEEDED +(\w+)", output("objdump", "-p", lib.folder / "libhotloop.so"))) <= {"libc", "libm"}
    shown = re.findall(r" (\w+)\n", output("nm", "-D", "--defined-only", lib.folder / "libhotloop.so"))
    assert set(shown) == set(re.findall(r"(hotloop_\w+)\(", (lib.folder / "hotloop.h").read_text()))
    assert "%zmm" not in output("objdump", "-d", lib.folder / "libhotloop.so")


CONVOLUTIONS = [  # x, filters, kernel, stride, dilation, groups
    ((3, 5, 40), 7, (4,), 2, 2, 1),
    ((4, 48, 19, 23), 40, (3, 3), 1, 1, 1),
    ((2, 64, 7, 7), 64, (3, 3), 1, 1, 1),
    ((2, 32, 20, 20), 32, (3, 3), 1, 2, 1),
    ((2, 32, 24, 24), 32, (5, 5), 1, 1, 1),
    ((2, 24, 15, 16), 24, (3, 3), 2, 1, 24),
    ((2, 12, 9, 9), 6, (2, 3), 1, 1, 3),
    ((1, 32, 8, 12, 12), 32, (3, 3, 3), 1, 1, 1),
    ((0, 3, 5, 5), 4, (3, 3), 1, 1, 1),
    ((2, 3, 30, 30), 32, (3, 3), 1, 1, 1),
    ((1, 32, 4, 16, 16), 32, (1, 3, 3), 1, 1, 1),
    ((2, 64, 30, 30), 64, (4, 3), 2, 1, 1),
]


def convolution(lib, dtype, shape, filters, kernel, stride, dilation, groups, last=0):
    rank = len(kernel)
    sizes = {"batch": shape[0], "channels": shape[1], "filters": filters, "groups": groups, "rank": rank}
    axes = {"size": shape[2:], "kernel": kernel, "stride": (stride,) * rank, "dilation": (dilation,) * rank}
    return lib.struct(
        "conv", dtype=dtype.itemsize, channels_last=last, **sizes, **axes, pad_before=(1,) * 3, pad_after=(2,) * 3
    )


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution(lib, case, dtype):
    rng, (shape, filters, kernel, stride, dilation, groups) = np.random.default_rng(0), case
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": [(1, 2)] * len(kernel)}
    for last, threads in (0, 1), (1, 3), (1, 16):
        conv, layout = convolution(lib, dtype, *case, last), ("row-major", "channels-last")[last]
        shapes = shape, (filters, shape[1] // groups, *kernel), (filters,)
        x, w, bias, *gradients = (normal(rng, dtype, *entry, layout=layout) for entry in shapes * 2)
        expected = reference.conv(x, w, bias, **options)
        outputs = np.zeros(len(kernel), np.int64)
        assert lib.status("conv_outputs", conv, outputs) == "OK"
        y, dy = (normal(rng, dtype, shape[0], filters, *outputs, layout=layout) for _ in range(2))
        gradients = gradients if threads < 16 else some(rng, *gradients)
        assert lib.run("forward", conv, threads, x, w, bias, y) == "OK"
        assert lib.run("backward", conv, threads, dy, x, w, *gradients) == "OK"
        assert_written([y, *gradients], [expected, *reference.conv_backward(dy, x, w, **options)], dtype, 512)


def random_convolution(rng):
    """A case like those of `CONVOLUTIONS`, from a family that is meant for one of the algorithms."""
    rank, batch, stride, dilation, groups = int(rng.choice([2, 2, 3])), rng.integers(1, 4), 1, 1, 1
    channels, filters = rng.choice([2, 24, 33, 64], 2)
    sizes, kernel = rng.integers(8, [40, 14][rank - 2], rank), rng.integers(1, 6, rank)
    match rng.integers(5):
        case 0:
            channels, filters, kernel = 6 * channels, 6 * filters, [1] * rank
        case 1:
            channels = filters = groups = channels
        case 2:
            channels, filters, stride, kernel = 64, 48, rng.integers(1, 3), np.maximum(kernel, 2)
        case 3:
            dilation, groups = rng.integers(1, 3), 1 + (channels % 2 == filters % 2 == 0)
            sizes += 2
        case 4:
            channels, filters, sizes, kernel = 64, 48, [600], [rng.choice([3, 5, 7, 11])]
    return (batch, channels, *sizes), filters, tuple(kernel), stride, dilation, groups


@pytest.mark.skipif(target.VECTOR_BITS > 256, reason="the library's vectors are narrower, so its sums differ")
def test_c_and_python_choose_alike_and_give_the_same_bits(lib, dtype, monkeypatch):
    """The algorithms round differently, so equal bits show an equal choice."""
    met, choose = set(), passes.choose

    def noted(kind, g, *args):
        algorithm, choice = choose(kind, g, *args)
        met.add((kind, algorithm))
        return algorithm, choice

    monkeypatch.setattr(passes, "choose", noted)
    plans.clear()
    for seed in range(120):
        rng = np.random.default_rng(seed)
        shape, filters, kernel, stride, dilation, groups = case = random_convolution(rng)
        last, direct, pads = rng.integers(2), rng.random() < 0.15, rng.integers(0, 3, 2) * (max(kernel) > 1)
        pads = pads if len(kernel) > 1 else np.full(2, kernel[0] // 2)
        conv, layout = convolution(lib, dtype, *case, last), ("row-major", "channels-last")[last]
        conv.pad_before[:], conv.pad_after[:], conv.direct = pads[:1].repeat(3), pads[1:].repeat(3), int(direct)
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": [pads.tolist()] * len(kernel)}
        options["algorithm"] = "direct" if direct else "auto"
        shapes = shape, (filters, shape[1] // groups, *kernel), (filters,)
        x, w, bias, *gradients = (normal(rng, dtype, *lengths, layout=layout) for lengths in shapes * 2)
        expected = kernels.conv(x, w, bias, **options)
        y, dy = (normal(rng, dtype, *expected.shape, layout=layout) for _ in range(2))
        gradients = some(rng, *gradients)
        needs = [gradient is not None for gradient in gradients]
        assert lib.run("forward", conv, 2, x, w, bias, y) == "OK"
        assert lib.run("backward", conv, 2, dy, x, w, *gradients) == "OK"
        in_python = expected, *kernels.conv_backward(dy, x, w, **options, needs=needs)
        assert [*map(np.array_equal, (y, *gradients), in_python)] == [True] * 4, f"seed {seed}"
    assert met == set(itertools.product(range(3), (select.DIRECT, select.DEPTHWISE, select.WINOGRAD, select.GEMM)))


def test_a_hole_and_a_fill_value_stay_in_their_windows(lib, dtype):
    x, w = with_a_hole_and_a_fill_value(dtype)
    conv = convolution(lib, dtype, x.shape, len(w), (3, 3), 1, 1, 1)
    conv.pad_after[:] = 1, 1, 1
    y, dx, dw = (np.empty_like(array) for array in (x, x, w))
    assert lib.run("forward", conv, 3, x, w, None, y) == "OK"
    assert lib.run("backward", conv, 3, x, x, w, dx, dw, None) == "OK"
    assert_each_is_right_by_its_own_size([y, dx, dw], x, w)
    conv.direct, tiled = 1, y.copy()
    assert lib.run("forward", conv, 3, x, w, None, y) == "OK"
    assert not np.array_equal(tiled, y)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 3, 5), (1, 30, 20, 150), (7, 9, 33, 17), (20, 12, 64, 130), (2, 0, 3, 4), (0, 2, 3, 4)]
)
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_recurrent_layers(lib, cell, sizes, dtype):
    """Against the Python kernels, with each optional array now given and now not."""
    rng, (n, t, f, h), is_gru = np.random.default_rng(sizes), sizes, cell == "gru"
    g, named = (4 - is_gru) * h, dict(zip(("batch", "steps", "features", "hidden"), sizes, strict=True))
    for turn, threads in enumerate([1, 2, 3, 16, 2, 5]):
        layer = lib.struct("recurrent", dtype=dtype.itemsize, cell=is_gru, reverse=turn % 2, **named)
        shapes = (n, t, f), (g, f), (g, h), (1 + is_gru, g), (n, h), (n, h)
        inputs, gradients = ([normal(rng, dtype, *shape, scale=0.2) for shape in shapes] for _ in range(2))
        results, upstream = ([normal(rng, dtype, *shape) for shape in [(n, t, h), (n, h), (n, h)]] for _ in range(2))
        mask, *inputs[3:] = some(rng, rng.random((n, t)) < 0.7, *inputs[3:])
        results[1:], upstream, gradients = some(rng, *results[1:]), some(rng, *upstream), some(rng, *gradients)
        if is_gru:
            inputs[5] = results[2] = upstream[2] = gradients[5] = None
        saved = guarded_bytes(lib.size("recurrent_saved", layer))
        for room in None, saved:
            assert lib.run("forward", layer, threads, *inputs[:4], mask, *inputs[4:], *results, room) == "OK"
        assert lib.run("backward", layer, threads, *inputs[:4], mask, saved, *upstream, *gradients) == "OK"

        bias, dy = np.zeros(shapes[3], dtype) if inputs[3] is None else inputs[3], upstream[0]
        first, last = ({"h0": inputs[4]}, {"dh": upstream[1]})
        if not is_gru:
            first["c0"], last["dc"] = inputs[5], upstream[2]
        out = getattr(kernels, cell)(*inputs[:3], *bias, **first, mask=mask, reverse=turn % 2)
        d = getattr(kernels, f"{cell}_backward")(np.zeros_like(out.y) if dy is None else dy, out.saved, **last)
        assert_written(results, [out.y, out.h, getattr(out, "c", None)], dtype)
        dbias = np.stack([d.db_ih, d.db_hh] if is_gru else [d.dbias])
        assert_written(gradients, [*d[:3], dbias, d.dh0, getattr(d, "dc0", None)], dtype)


@pytest.mark.parametrize("count", [0, 1, 37, 300_001])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_huber(lib, reduction, count, dtype):
    rng, options = np.random.default_rng(count), {"delta": 0.7, "reduction": reduction}
    huber = lib.struct(
        "huber", dtype=dtype.itemsize, reduction=["none", "sum", "mean"].index(reduction), count=count, delta=0.7
    )
    a, y, weights, da, dy = (normal(rng, dtype, count) for _ in range(5))
    loss, dloss = (normal(rng, dtype, *[count] * (reduction == "none")) for _ in range(2))
    for w, upstream in (weights, dloss), (None, None):
        assert lib.run("forward", huber, 3, a, y, w, loss) == "OK"
        assert lib.run("backward", huber, 3, upstream, a, y, w, da, dy) == "OK"
        gradients = reference.huber_loss_backward(a, y, w, dloss=1.0 if upstream is None else upstream, **options)
        assert_written([loss, da, dy], [reference.huber_loss(a, y, w, **options), *gradients[:2]], dtype)


@pytest.mark.parametrize("decoupled", [False, True])
def test_adam(lib, decoupled, dtype):
    rng, options = (
        np.random.default_rng(0),
        {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2, "decoupled_weight_decay": decoupled},
    )
    grad, *ours = (normal(rng, dtype, 100_003) for _ in range(4))
    np.abs(ours[2], out=ours[2])
    param, *moments = expected = [entry.copy() for entry in ours]
    kernels.adam_step(param, grad, *moments, 3, betas=(0.8, 0.9), **options)
    adam = lib.struct("adam", dtype=dtype.itemsize, count=len(grad), step=3, beta1=0.8, beta2=0.9, **options)
    assert lib.run("step", adam, 2, grad, *ours) == "OK"
    assert_written(ours, expected, dtype, 4)


@pytest.mark.parametrize("form", ["dense", "sequential", "sum"])
def test_the_proximal_update(lib, form, dtype):
    rng, rates, sizes = (
        np.random.default_rng(0),
        {"alpha": 0.5, "l1": 0.3, "l2": 2},
        {"rows": 9000, "width": 19, "count": 9000},
    )
    var, grad = (normal(rng, dtype, 9000, 19) for _ in range(2))
    indices, expected = np.arange(9000) if form == "dense" else rng.integers(9000, size=9000), var.copy()
    duplicates = "sum" if form == "sum" else "sequential"
    kernels.sparse_apply_proximal_gradient_descent(expected, *rates.values(), grad, indices, duplicates=duplicates)
    proximal = lib.struct("proximal", dtype=dtype.itemsize, **sizes, **rates, sum_duplicates=form == "sum")
    assert lib.run("step", proximal, 3, grad, None if form == "dense" else indices, var) == "OK"
    assert_close(var, expected, dtype, 4)


def test_bad_arguments_get_a_status_and_nothing_is_written(lib):
    x, w, y = np.ones((1, 2, 5), "f4"), np.ones((3, 2, 2), "f4"), np.zeros((1, 3, 7), "f4")
    conv = convolution(lib, x.dtype, x.shape, 3, (2,), 1, 1, 1)
    context, workspace = lib.context(conv, 1)

    def status(context=context, x=x, y=y, **changes):
        entry = type(conv).from_buffer_copy(conv)
        for name, value in changes.items():
            setattr(entry, name, value)
        return lib.status("conv_forward", context, entry, x, w, None, y)

    assert status(None) == status(x=None) == status(context * [1, 1, 2, 0, 0]) == "NULL"
    assert status(dtype=2) == status(context * [1, 1, 0, 1, 1]) == "BAD_VALUE"
    assert (
        status(groups=2)
        == status(rank=4)
        == status(kernel=(9,))
        == status(stride=(0,))
        == status(batch=-1)
        == "BAD_SHAPE"
    )
    assert status(batch=2**62) == status(size=(2**63 - 1,)) == "TOO_LARGE"
    assert status(x=x.ctypes.data + 1) == "UNALIGNED"
    assert status(x=y) == status(y=workspace[len(workspace) % 4 :]) == "OVERLAP"
    assert status(context // [1, len(workspace), 1, 1, 1]) == "SMALL_WORKSPACE"
    proximal = lib.struct("proximal", dtype=4, rows=3, width=7, count=2, alpha=1)
    for index in -1, 3:
        assert lib.run("step", proximal, 1, np.ones((2, 7), "f4"), np.array([0, index]), y) == "BAD_INDEX"
    for proximal.count in 0, 2:
        assert lib.run("step", proximal, 1, np.ones((3, 7), "f4"), None, y) == "BAD_SHAPE"
    assert not y.any()
    assert status() == "OK"


def test_an_unknown_cpu_and_a_missing_compiler_are_named(tmp_path, monkeypatch, capsys):
    assert _cli.main(["export", str(tmp_path / "lib"), "--cpu", "abacus"]) == 1
    assert re.search(r"cpu must be LLVM's name .* got 'abacus'", capsys.readouterr().err)
    monkeypatch.setenv("CC", "no-such-cc")
    assert _cli.main(["export", str(tmp_path / "lib")]) == 1
    assert "no-such-cc was not found" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def wave(scale, *shape):
    return (scale * np.sin(np.arange(np.prod(shape), dtype=float) ** 2)).astype("f4").reshape(shape)


def assert_printed(text, **expected):
    """The examples print a weighted sum of each array."""
    printed = dict(map(str.split, text.splitlines()))
    assert list(printed) == list(expected)
    for name, array in expected.items():
        total = array.ravel() @ np.cos(np.arange(array.size))
        assert float(printed[name]) == pytest.approx(total, abs=1e-5 * float(np.linalg.norm(array))), name


def first_layer():
    """x, w and z, channels-last; and the function from dz to dw."""
    x, w = wave(1, 8, 50, 16), wave(0.2, 32, 3, 16)
    operands = x.swapaxes(1, 2), w.swapaxes(1, 2)

    def pull(dz):
        return kernels.conv_backward(dz.swapaxes(1, 2), *operands, padding="causal").dw.swapaxes(1, 2)

    return x, w, kernels.conv(*operands, padding="causal").swapaxes(1, 2), pull


def test_the_c_example(lib, tmp_path):
    flags = f"-I{lib.folder}", f"-L{lib.folder}", f"-Wl,-rpath,{lib.folder}", "-lhotloop", "-lm", "-pthread"
    output("cc", "-Wall", "-Wextra", "-Werror", ROOT / "examples/c/example.c", *flags, "-o", tmp_path / "example")
    x, w, z, pull = first_layer()
    out, labels = kernels.lstm(z, wave(0.2, 192, 32), wave(0.1, 192, 48)), wave(1, 8, 50, 48)
    dy = kernels.huber_loss_backward(out.y, labels, delta=0.5, reduction="sum")[0]
    dw = pull(kernels.lstm_backward(dy, out.saved).dx)
    kernels.adam_step(w, dw, np.zeros_like(w), np.zeros_like(w), 1, lr=0.01, eps=1e-3)
    kernels.sparse_apply_proximal_gradient_descent(x.reshape(-1, 16), 0.5, 0.5, 2, wave(1, 3, 16), np.array([7, 2, 7]))
    loss = kernels.huber_loss(out.y, labels, delta=0.5, reduction="sum")
    assert_printed(output(tmp_path / "example"), loss=loss, dw=dw, w=w, x=x)


@pytest.mark.skipif(not shutil.which("javac") or " 17." not in output("javac", "--version"), reason="needs Java 17")
def test_the_java_example(lib, tmp_path):
    module = "--add-modules", "jdk.incubator.foreign"
    output("javac", *module, "-d", tmp_path, ROOT / "examples/c/Example.java")
    access = "--enable-native-access=ALL-UNNAMED", f"-Djava.library.path={lib.folder}"
    _, _, z, pull = first_layer()
    operands, options = (z, wave(1, 8, 50, 32)), {"delta": 0.5, "reduction": "sum"}
    loss, dz = kernels.huber_loss(*operands, **options), kernels.huber_loss_backward(*operands, **options)[0]
    assert_printed(output("java", *module, *access, "-cp", tmp_path, "Example"), loss=loss, dw=pull(dz))
