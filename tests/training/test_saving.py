"""hotloop.save and hotloop.load."""

import dataclasses
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from own_layers import Highway, halves
from support import peak_bytes, run_python

import hotloop
from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import activations, constraints, initializers, noise
from hotloop.training import saving

RNG = np.random.default_rng(0)
X, Y = RNG.integers(9, size=(12, 6)), RNG.integers(3, size=(12, 6))
STORED = Path(__file__).parents[1] / "stored" / "model-1.safetensors"


def model():
    """With something of everything that has to be saved."""
    layers = [
        L.EmbeddingSequenceLayer(9, 4, updater=optim.Updater("AdaGrad", lr=0.1)),
        L.LSTM(
            3, dropout=noise.SpatialDropout(0.2), weight_noise={"RW": noise.WeightNoise(initializers.Normal(0, 0.1))}
        ),
        L.BatchNormalization(lr=optim.schedules.Ramp(0.1, 5)),
        L.FrozenLayerWithBackprop(L.DenseLayer(4, activation=activations.LeakyReLU(0.2))),
        L.RnnOutputLayer(3, constraints=constraints.MinMaxNorm(0.1), loss_options={"weights": np.array([1, 2, 3])}),
    ]
    defaults = {"l2": optim.schedules.Exponential(0.1, 0.5, per="epoch"), "gradient_normalization": "clip_l2_per_layer"}
    net = L.MultiLayerNetwork(layers, input_shape=(None,), tbptt_length=4, defaults=defaults, seed=0, dtype="float64")
    return net, optim.Adam(net.parameters(), lr=optim.schedules.Step(0.01, 0.5, 4), amsgrad=True)


def epoch(net, opt):
    return training.fit(net, opt, X, Y, batch_size=5, shuffle=False, verbose=0).history["loss"]


@pytest.fixture
def saved(tmp_path):
    epoch(*(pair := model()))
    hotloop.save(tmp_path / "model", *pair)
    return tmp_path / "model"


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(saved):
    (net, opt), (twin, twin_opt) = model(), hotloop.load(saved)
    epoch(net, opt)
    assert (twin.config, twin.score(X, Y), twin_opt.defaults) == (net.config, net.score(X, Y), opt.defaults)
    assert epoch(twin, twin_opt) == epoch(net, opt)
    assert twin.params().tobytes() == net.params().tobytes()


def test_a_stored_file_of_version_1_opens_and_trains_on():
    """It has `model()` after one `epoch`."""
    net, opt = hotloop.load(STORED)
    assert (opt.iteration, opt.epoch, net.score(X, Y)) == (6, 1, pytest.approx(14.7772465006))
    assert epoch(net, opt) == [pytest.approx(14.1883270793)]


@pytest.mark.parametrize("kind", optim.optimizer.KINDS.values())
def test_every_optimiser_comes_back(kind, tmp_path):
    net = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(6,))
    opt = kind(net.parameters()[::-1])
    training.train_on_batch(net, opt, X, Y[:, 0])
    hotloop.save(tmp_path / "model", net, opt)
    twin, twin_opt = hotloop.load(tmp_path / "model")
    for pair in (net, opt), (twin, twin_opt):
        training.train_on_batch(*pair, X, Y[:, 0])
    assert (type(twin_opt), twin.params().tobytes()) == (kind, net.params().tobytes())


def test_tensors_have_their_logical_shapes_for_any_reader(saved):
    tensors, table = safetensors.numpy.load_file(saved), hotloop.load(saved)[0].param_table()
    assert tensors["params.4_W"].shape == (3, 4)
    assert all(np.array_equal(tensors[f"params.{key}"], value) for key, value in table.items())


def test_what_is_the_users_own_is_supplied_by_the_caller(tmp_path):
    net = L.MultiLayerNetwork([Highway(2.0), L.SameDiffLambdaLayer(halves)], input_shape=(6,))
    hotloop.save(path := tmp_path / "model", net)
    twin, opt = hotloop.load(path, [Highway, halves])
    assert opt is None
    assert np.array_equal(twin.output(X), net.output(X))
    with pytest.raises(ValueError, match="custom_objects must supply 'halves'"):
        hotloop.load(path, [Highway])


def test_what_could_not_come_back_is_not_saved(tmp_path):
    @dataclasses.dataclass(eq=False)
    class Tagged(L.MaskLayer):
        tags: set

    class Plain(Highway):
        def __init__(self, width):
            self.width = width

    path, twins = tmp_path / "model", [L.ActivationLayer(lambda x: x), L.ActivationLayer(lambda x: -x)]
    with pytest.raises(TypeError, match=r"Plain must be a dataclass.* width"):
        hotloop.save(path, L.MultiLayerNetwork([Plain(2)], input_shape=(2,)))
    with pytest.raises(TypeError, match="must be plain data"):
        hotloop.save(path, L.MultiLayerNetwork([Tagged({1})], input_shape=(2,)))
    with pytest.raises(ValueError, match="two named '<lambda>'"):
        hotloop.save(path, L.MultiLayerNetwork(twins, input_shape=(2,)))
    with pytest.raises(ValueError, match="opt must hold only parameters of net"):
        hotloop.save(path, model()[0], model()[1])
    assert not list(tmp_path.iterdir())


def test_a_schedule_from_another_module_a_math_function_and_any_field_come_back(tmp_path):
    code = """
        import dataclasses
        import hotloop
        from hotloop import layers as L, optim

        @dataclasses.dataclass(frozen=True)
        class Warm(optim.schedules.Schedule):
            def at(self, i):
                return 1.0

        @dataclasses.dataclass(eq=False)
        class Own(L.MaskLayer):
            custom: int = 0

        layers = [Own(custom=7), L.OutputLayer(1, activation=hotloop.kernels.math.relu, l2=Warm())]
        net = L.MultiLayerNetwork(layers, input_shape=(1,))
        hotloop.save("model", net, optim.SGD(net.parameters(), lr=Warm()))
    """
    run_python(code, cwd=tmp_path)
    custom_layer = dataclasses.make_dataclass("Own", [("custom", int, 0)], bases=(L.MaskLayer,), eq=False)
    net, opt = hotloop.load(tmp_path / "model", {"Own": custom_layer, "Warm": lambda per: optim.schedules.Fixed(3)})
    assert (net.layers[0].custom, net.layers[1].activation) == (7, hotloop.kernels.math.relu)
    assert net.layers[1].l2 == opt.param_groups[0]["lr"] == optim.schedules.Fixed(3)


def test_any_cut_or_changed_byte_is_noticed(saved):
    content, rng = saved.read_bytes(), np.random.default_rng(1)
    for at in [0, 7, 8, len(content) - 1, *rng.integers(len(content), size=150)]:
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]:
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|needs a newer"):
                hotloop.load(saved)


def rewrite(path, change):
    """With a right checksum."""
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["hotloop"])
    change(header)
    text, tensors = json.dumps(header), safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors, path, {"hotloop": text, "hotloop.sha256": saving._checksum(text, tensors)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h.update(version=2), "format version 1, got 2: it needs a newer hotloop"),
        (lambda h: h["network"]["layers"][0].update(n_in=10**7), r"params\['0_W'\] must have shape"),
        (lambda h: h["network"]["layers"][0].update(n_in=10**13), "must have shape|more memory than there is"),
        (lambda h: h["network"]["layers"][2].update({"class": "this.s"}), "must supply 'this.s'"),
        (lambda h: h["network"]["layers"][2].update(colour=1), "colour"),
        (lambda h: h["optimizer"].update(keys=[]), "cannot be loaded"),
        (lambda h: h.pop("random"), "cannot be loaded"),
    ],
)
def test_a_file_that_is_whole_but_wrong_is_refused(saved, change, message):
    rewrite(saved, change)

    def refused():
        with pytest.raises(ValueError, match=message):
            hotloop.load(saved)

    assert peak_bytes(refused) < 1 << 20
    assert "this" not in sys.modules


def test_other_files_are_refused(tmp_path):
    model()[1].save(tmp_path / "state")
    with pytest.raises(ValueError, match="it has no network"):
        hotloop.load(tmp_path / "state")
    with pytest.raises(FileNotFoundError):
        hotloop.load(tmp_path / "absent")


@pytest.mark.parametrize("killed", [False, True], ids=["a full disk", "a kill"])
def test_a_failed_write_leaves_the_old_file_whole(saved, killed):
    """A limit on the size of files stops the write half way, with an error or with a signal."""
    content = saved.read_bytes()
    code = f"""
        import resource, signal
        import hotloop
        net = hotloop.layers.MultiLayerNetwork([hotloop.layers.DenseLayer(500)], input_shape=(500,))
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        hotloop.save({str(saved)!r}, net)
    """
    result = run_python(code, check=False)
    assert result.returncode == (-signal.SIGXFSZ if killed else 1)
    assert saved.read_bytes() == content
    assert killed or ("OSError: path must be" in result.stderr and list(saved.parent.iterdir()) == [saved])
