"""Saving and loading optimisers, and their schedules."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from hotloop import layers, optim, training
from hotloop.optim import Adam, Parameter
from hotloop.optim import schedules as S

KINDS = list(optim.optimizer.KINDS.values())


def stepped(opt, count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        for param in opt.parameters()[:-1]:  # the last never has a state
            param.grad = np.asarray(rng.standard_normal(param.data.shape), param.data.dtype)
        opt.step()
    return opt


def made(kind=Adam, **options):
    arrays = np.ones((3, 4), np.float32).T, np.ones(()), np.ones((0, 2)), np.ones(2)
    first, *rest = map(Parameter, arrays)
    return kind([{"params": [first], "name": "first"}, {"params": rest}], **options)


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, by_file, tmp_path):
    first, second = stepped(made(kind, lr=S.Ramp(S.Map({0: 0.1, 4: 0.3}), 5)), 3), made(kind, lr=5)
    for source, dest in zip(first.parameters(), second.parameters(), strict=True):
        dest.data[...] = source.data
    if by_file:
        first.save(tmp_path / "state")
        second.load(str(tmp_path / "state"))
        assert [path.name for path in tmp_path.iterdir()] == ["state"]
    else:
        second.load_state_dict(first.state_dict())
    assert [{**g, "params": 0} for g in first.param_groups] == [{**g, "params": 0} for g in second.param_groups]
    for a, b in zip(stepped(first, 3, 1).parameters(), stepped(second, 3, 1).parameters(), strict=True):
        assert np.array_equal(a.data, b.data)


def test_states_are_copied_both_ways_and_cast():
    tensor = torch.ones(3, dtype=torch.float64)
    tensor.grad, peer = tensor.clone(), torch.optim.Adam([tensor], lr=torch.tensor(0.5))
    peer.step()
    opt = Adam([param := Parameter(np.ones(3, np.float32))])
    opt.load_state_dict(peer.state_dict())
    saved = opt.state_dict()
    assert (set(saved), saved["param_groups"][0]["lr"]) == ({"state", "param_groups"}, 0.5)
    peer.state[tensor]["exp_avg"].zero_()
    saved["state"][0]["exp_avg"].fill(0)
    assert opt.state[param]["exp_avg"].tolist() == [np.float32(0.1)] * 3


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        (r"groups of \[1, 3\] parameters .* got \[1\]", lambda s: s["param_groups"].pop()),
        (r"got \[1, 2\]", lambda s: s["param_groups"][1]["params"].pop()),
        (
            r"\[1\]\['exp_avg'\] must be reals of the parameter's shape \(\)",
            lambda s: s["state"][1].update(exp_avg=np.ones(2)),
        ),
        ("must have max_exp_avg_sq", lambda s: s["param_groups"][1].update(amsgrad=True)),
        ("Adam's options, got a group without betas, eps", lambda s: s.update(made(optim.SGD).state_dict())),
        ("must have exp_avg_sq", lambda s: s["state"][1].pop("exp_avg_sq")),
        (r"\['step'\] must be at least 0", lambda s: s["state"][1].update(step=-1)),
        ("lr must be in", lambda s: s["param_groups"][1].update(lr=-1)),
        (r"got also \[9\]", lambda s: s["state"].update({9: {}})),
        ("state_dict must have the dict 'state'", lambda s: s.pop("state")),
        ("a schedule's class must be one of", lambda s: s["param_groups"][1].update(lr_schedule={"class": "os"})),
    ],
)
def test_a_bad_state_changes_nothing(message, spoil):
    saved, opt = stepped(made(lr=0.3), 2).state_dict(), stepped(made(), 1)
    before = opt.state_dict()
    spoil(saved)
    with pytest.raises((TypeError, ValueError), match=message):
        opt.load_state_dict(saved)
    np.testing.assert_equal(opt.state_dict(), before)


def test_format_version_1_opens(tmp_path):
    options = {"lr": 0.1, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False, "params": [0]}
    header = {"version": 1, "class": "Adam", "clock": [2, 0], "state": {"0": {"step": 2}}, "param_groups": [options]}
    moments = {"0.exp_avg": np.array([0.09]), "0.exp_avg_sq": np.array([0.000999])}
    safetensors.numpy.save_file(moments, tmp_path / "state", {"hotloop.optim": json.dumps(header)})
    opt = Adam([param := Parameter(np.array([0.832994176534]), np.array([-0.5]))], lr=5)
    opt.load(tmp_path / "state")
    opt.step()
    assert param.data == pytest.approx(0.815267457001, abs=1e-11)


def test_bad_files_are_named(tmp_path):
    opt, path = stepped(made(), 1), tmp_path / "state"
    opt.save(path)
    whole = path.read_bytes()
    with pytest.raises(ValueError, match="must hold the state of Nadam, got that of Adam"):
        made(optim.Nadam).load(path)
    opt.param_groups[0]["name"] = object()
    with pytest.raises(TypeError, match="must be plain data"):
        opt.save(path)
    assert path.read_bytes() == whole
    for content in b"", whole[:-1], whole[:50], safetensors.numpy.save({"x": np.ones(1)}):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="state is damaged or something else"):
            opt.load(path)
    path.write_bytes(whole.replace(b'version\\": 1', b'version\\": 2'))
    with pytest.raises(ValueError, match="needs a newer hotloop"):
        opt.load(path)
    for call in made().save, made().load:
        with pytest.raises(FileNotFoundError, match="absent"):
            call(tmp_path / "absent" / "state")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (S.Fixed(2), [2, 2, 2]),
        (S.Exponential(8, 0.5), [8, 4, 2, 1]),
        (S.Inverse(36, 1, 2), [36, 9, 4]),
        (S.Step(8, 0.5, 2), [8, 8, 4, 4, 2]),
        (S.Sigmoid(4, -np.log(3), 1), [3, 2, 1]),
        (S.Sigmoid(4, -1e6, 1), [4, 2, 0]),
        (S.Poly(9, 2, 3), [9, 4, 1, 0, 0]),
        (S.Map({3: 1, 0: 5, 1: 2}), [5, 2, 2, 1, 1]),
        (S.Cycle(1, 5, 7, 3, 0.5), [1, 3, 5, 3, 1, 0.5, 0.25, 1, 3]),
        (S.Ramp(S.Exponential(6, 2), 3), [2, 8, 24, 48]),
        (S.Ramp(4, 2), [2, 4, 4]),
    ],
)
def test_a_schedule_sets_each_steps_rate(schedule, rates):
    opt = optim.SGD([param := Parameter(np.zeros(()), -np.ones(()))], lr=schedule)
    for total in np.cumsum(rates):
        opt.step()
        assert param.data == pytest.approx(total)
    assert S.from_config(json.loads(json.dumps(schedule.config))) == schedule


def test_fit_counts_epochs_for_a_schedule():
    net = layers.MultiLayerNetwork([layers.OutputLayer(2)], input_shape=(3,), seed=0)
    opt, seen = optim.SGD(net.parameters(), lr=S.Map({0: 0.1, 2: 0}, per="epoch")), []
    for _ in range(3):
        training.fit(net, opt, np.eye(3), np.array([0, 1, 1]), batch_size=1, verbose=0)
        seen.append(net.params().tolist())
    assert (opt.iteration, opt.epoch) == (9, 3)
    assert seen[0] != seen[1] == seen[2]


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("value must be in", lambda: S.Fixed(-1)),
        ("step must be at least 1", lambda: S.Step(1, 1, 0)),
        ("per must be one of", lambda: S.Exponential(1, 1, per="batch")),
        ("a rate for time 0", lambda: S.Map({1: 1})),
        ("annealing must be less", lambda: S.Cycle(1, 2, 5, 5)),
    ],
)
def test_a_bad_schedule_is_refused(message, make):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_run_whose_rate_has_reached_zero_can_be_saved():
    opt = stepped(made(optim.FTRL, lr=S.Poly(0.1, 1, 3)), 3)
    made(optim.FTRL).load_state_dict(opt.state_dict())
    with pytest.raises(ValueError, match="scheduled lr must be positive"):
        opt.step()


def test_a_state_that_was_just_switched_on_is_saved():
    opt, other = stepped(made(), 1), made()
    opt.param_groups[0]["amsgrad"] = True
    other.load_state_dict(opt.state_dict())
    assert not other.state[other.parameters()[0]]["max_exp_avg_sq"].any()


def test_a_schedule_of_ones_own_does_not_take_the_place_of_ours():
    @dataclasses.dataclass(frozen=True)
    class Fixed(S.Schedule):
        value: float

        def at(self, i):
            return 99

    assert [S.from_config(kind(1).config)(0) for kind in (S.Fixed, Fixed)] == [1, 99]
