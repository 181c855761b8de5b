"""`hotloop bench`, and the public tools for kernels of one's own. No time is asserted."""

import contextlib
import json

import numpy as np
import pytest

from hotloop import _cli, bench, kernels
from hotloop.bench import catalogue, command, limits, races, timing
from hotloop.kernels import primitives as p

pytestmark = pytest.mark.slow
IMAGES, SEQUENCES = "--shape 2,5,9,8", "--steps 3 --batch 2 --hidden 5"
SMALL = {
    **dict.fromkeys(("transposed", "pool", "batch-norm", "activation", "response-norm", "prelu", "lp-pool"), IMAGES),
    **dict.fromkeys(("upsample", "dropout", "cnn", "residual", "jax-conv"), IMAGES),
    **dict.fromkeys(("lstm", "own-cell", "packed", "torch-packed", "jax-scan"), SEQUENCES),
    "gru": f"{SEQUENCES} --dtype float64",
    "conv": "--shape 2x6x9x8 --filters 4 --kernel 3,2 --padding 0 --groups 2 --channels-first",
    "attention": "--steps 5 --heads 2 --features 3 --causal",
    "selective-scan": "--steps 3 --channels 5 --states 2",
    "inference": "--side 7 --channels 3",
    "matmul": "--m 3 --n 4 --k 5",
    "huber": "--shape 9,4 --weighted",
    "adam": "--tensors 2 --size 9",
    "proximal": "--rows 50 --count 9",
    "cross-entropy": "--rows 3",
    **dict.fromkeys(("layer-norm", "rms-norm", "rowwise"), "--rows 3"),
    "group-norm": "--shape 2,6,5,4 --groups 3",
    **dict.fromkeys(("softmax", "elementwise"), "--shape 3,5"),
    "embedding": "--rows 9 --count 20",
    "tagger": "--words 9 --width 4 --steps 3",
    "epoch": "--rows 64",
}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(timing, "_TURN", 0)
    monkeypatch.setattr(timing, "_LEAST_TURNS", 1)
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)


def results(capsys, line):
    assert _cli.main(["bench", *line.split(), "--json", "--seconds", "0"]) == 0
    return json.loads(capsys.readouterr().out)["results"]


@pytest.mark.parametrize("operation", sorted(set(catalogue.OPERATIONS) - {"resnet", "saturated"}))
def test_an_operation_is_checked_and_raced(operation, capsys):
    (row,) = results(capsys, f"{operation} {SMALL[operation]}")
    ours, *peers = row["seconds"].values()
    assert row["ratio"] == min(peers) / ours
    assert row["checked_against"] == list(row["seconds"])[1:] * (operation != "dropout")


@pytest.mark.parametrize(
    "line",
    [
        f"conv {IMAGES} --filters 4 --stride 2,1 --dilation 1,2 --padding same --bias --activation gelu",
        "conv --shape 2,3,20 --filters 4 --padding causal --dilation 2 --only dw",
        "transposed --shape 2,4,7 --filters 6 --groups 2 --output-padding 1",
        f"pool {IMAGES} --kernel 3,2 --stride 2,1 --padding 1,0 --dilation 2 --ceil-mode",
        f"lstm {SEQUENCES} --inputs 7",
        f"own-cell {SEQUENCES} --inputs 2",
        "attention --steps 5 --keys 9 --heads 4 --groups 2 --features 3 --padded 0.5 --causal",
        "matmul --m 3 --n 4 --k 50 --dtype bfloat16 --transposed",
        "matmul --m 3 --n 4 --k 50 --pack int8",
    ],
)
def test_an_operations_options_reach_all_contenders(line, capsys):
    (row,) = results(capsys, line)
    assert "torch" in row["checked_against"]


@pytest.mark.parametrize("operation", ["conv", "transposed", "lstm", "huber", "adam", "proximal", "pool", "batch-norm"])
def test_without_peers_the_reference_checks(operation, capsys, monkeypatch):
    monkeypatch.setattr(races, "is_installed", lambda _: False)
    (row,) = results(capsys, f"{operation} {SMALL[operation]}")
    assert (row["peer"], row["checked_against"]) == (None, ["reference"])


def test_a_table_and_a_chart(capsys, tmp_path):
    arguments = ["bench", "--chart", str(tmp_path / "chart.svg"), "--seconds", "0", "matmul", "--m", "400"]
    assert _cli.main(arguments) == 0
    name, ours, rate, share, _, theirs, ratio = map(
        str.strip, capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]
    )
    assert name == "matmul m 400"
    assert float(ratio[:-1]) == pytest.approx(float(theirs) / float(ours), abs=0.01, rel=0.01)
    assert float(rate.split()[0]) == pytest.approx(2 * 400 * 1024**2 / float(ours) / 1e6, abs=1)
    assert float(share[:-1]) == pytest.approx(100e9 * float(rate.split()[0]) / limits.peak_flops(), abs=3)
    assert ratio in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv --shape 4,4", "shape must be N,C"),
        ("conv --stride 1,2,3", "stride must be one number, or one for each of the 2"),
        ("conv --padding causal", "causal"),
        ("pool --kind min", "kind must be"),
        ("cnn --shape 4", "cannot be raced with shape 4"),
        ("--chart a.doc", "--chart must be"),
    ],
)
def test_a_mistake_is_named(line, message, capsys):
    assert _cli.main(["bench", *line.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [np.ones(4), np.array([1, 1, 1 + 1e-8]), np.array([1, np.nan, 1])])
def test_a_race_refuses_results_that_differ(wrong):
    with pytest.raises(ValueError, match="mine and peer must give the same results"):
        bench.race({"mine": lambda: wrong, "peer": lambda: np.ones(3)})


FAINT = np.random.default_rng(0).standard_normal((2, 20), np.float32) * np.float32(1e-7)
ONES, SPECIAL = np.ones(3, np.float32), np.array([-np.inf, np.nan, 1])


@pytest.mark.parametrize(
    ("mine", "peers", "options", "message"),
    [
        ({"y": ONES, "dx": None, "loss": 2.0}, {"loss": 2, "y": ONES}, {}, None),
        ((ONES, None), [ONES], {}, None),
        (None, None, {}, None),
        (SPECIAL, SPECIAL, {}, None),
        (FAINT[0], FAINT[1], {}, "is off by .* as `zero`"),
        (FAINT[0], FAINT[1], {"zero": 1e-6}, None),
        (0 * FAINT[0], FAINT[0], {}, "is off by"),
        (ONES * 1.01, ONES, {"tolerance": 0.02}, None),
        (ONES * 1.01, ONES, {"tolerance": 0.005}, "result 0 is off by 0.01"),
        ({"y": 2 * ONES}, {"y": ONES}, {}, r"result \['y'\] is off by 1"),
        ({"y": ONES}, {"z": ONES}, {}, "got keys"),
        (None, ONES, {}, "got shapes"),
        (2 * FAINT[0], FAINT[0], {}, "is off by"),
        (FAINT[0], FAINT[1], {"zero": 0}, "is off by"),
        ((2e4, 0 * FAINT[0]), (2e4, 1e6 * FAINT[0]), {}, "result 1 is off by"),
        (ONES, ONES, {"tolerance": -1}, "tolerance must be"),
    ],
)
def test_what_a_race_takes_for_the_same_results(mine, peers, options, message):
    with contextlib.nullcontext() if message is None else pytest.raises(ValueError, match=message):
        assert bench.race({"mine": lambda: mine, "peer": lambda: peers}, seconds=0, **options).peer == "peer"


DATA = np.random.default_rng(1).standard_normal((2, 300, 20), np.float32)
X, TINY = DATA[0], np.float32(1e-9)


def softmax_gradient_sums():
    return kernels.softmax_backward(DATA[1], kernels.softmax(X)).dx.sum(1)


def bias_gradient_before_a_norm():
    torch = pytest.importorskip("torch")
    bias = torch.zeros(20, requires_grad=True)
    y = torch.nn.functional.batch_norm(torch.tensor(X) + bias, None, None, training=True)
    return torch.autograd.grad(y, bias, torch.tensor(DATA[1]))


@pytest.mark.parametrize(
    ("mine", "peers"),
    [
        (lambda: (X - X.mean(0)).mean(0), lambda: (X[::-1] - X[::-1].mean(0)).mean(0)),
        (lambda: (X - X.mean()).sum(), lambda: (X.astype(float) - X.mean(dtype=float)).sum()),
        (softmax_gradient_sums, lambda: np.zeros(300, np.float32)),
        (lambda: (X - X.mean(0)).sum(0), bias_gradient_before_a_norm),
    ],
)
def test_a_race_takes_rounding_noise_for_zero(mine, peers):
    with pytest.raises(ValueError, match="is off by"):
        bench.race({"mine": mine, "peer": peers}, seconds=0, zero=0)
    before = mine()
    assert bench.race({"mine": mine, "peer": peers}, seconds=0).peer == "peer"
    np.testing.assert_array_equal(mine(), before)  # the direction of rounding is as it was


@pytest.mark.parametrize(
    ("mine", "peers"),
    [
        (lambda: DATA[0].sum(0) * TINY, lambda: DATA[1].sum(0) * TINY),
        (lambda: DATA[0].sum() * TINY, lambda: DATA[1].sum() * TINY),
        (lambda: (X, X[::-1] * TINY), lambda: (X, X * TINY)),
        (lambda: np.zeros_like(X), lambda: X * TINY),
        (lambda: X * 1e-20 * 1.01, lambda: X * 1e-20),
        (lambda: (1 + X * TINY) - 1, lambda: X * TINY),  # only mine is noise
        (lambda: np.random.default_rng().standard_normal(20) * TINY, lambda: np.zeros(20)),
        (lambda: np.floor(abs(X) / 3 * 3 / abs(X)), lambda: np.floor(abs(X) / 7 * 7 / abs(X))),
    ],
)
def test_a_race_refuses_small_results_that_differ(mine, peers):
    with pytest.raises(ValueError, match="is off by"):
        bench.race({"mine": mine, "peer": peers}, seconds=0)


@p.kernel
def centre(item: p.Item, x: p.Ptr, rows: p.Ints, count: int, scale: float) -> None:
    if item.phase == 0:
        item.shared[item.number] = p.lane_sum(p.load_first(x + rows[item.number], count)) * scale
    else:
        row = x + rows[item.number]
        p.store_first(row, p.load_first(row, count) - item.shared[1 - item.number], count)


def test_a_kernel_of_ones_own_has_phases_and_checked_arguments(dtype):
    x, rows = np.array([1, 3, 10, 30], dtype), np.array([0, 2])
    for arguments, message in [
        (((2, 2), [1.0], rows, 2, 0.5), "x must be a NumPy array"),
        (((2, 2), x[::2], rows, 2, 0.5), "x must be a row-major"),
        (((2, 2), rows, rows, 2, 0.5), "x must be bfloat16, float16, float32 or float64"),
        (((2, 2), np.frombuffer(bytes(32)), rows, 2, 0.5), "x must be writeable"),
        (((2, 2), x, x, 2, 0.5), "rows must be int64"),
        (((2, 2), x, rows, 2.0, 0.5), "count must be int"),
        (((2, 2), x, rows, 2**70, 0.5), "count must fit"),
        (((2, 2), x, rows, 2), r"must be \(x, rows, count, scale\), got 3"),
        ((-1, x, rows, 2, 0.5), "items must be at least 0"),
        (([1] * 5, x, rows, 2, 0.5), "1 to 4 phases"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            centre.launch(*arguments, shared=2)
    centre.launch((2, 2), x, rows, 2, 0.5, shared=2)
    assert x.tolist() == [-19, -17, 8, 28]
    with pytest.raises(TypeError, match="function must take an Item"):
        p.kernel(lambda x: None)
