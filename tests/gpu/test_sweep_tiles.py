"""The sweep proposes tiles that the kernels can run, and chooses the fastest of those that are right."""

import random
from types import SimpleNamespace

import pytest

from hotloop.kernels.cuda import tuning

SHARED_BYTES = {(8, 0): 163 << 10, (8, 6): 99 << 10, (9, 0): 227 << 10}  # that a block may ask for
H100 = SimpleNamespace(capability=(9, 0), shared_bytes=SHARED_BYTES[9, 0])


@pytest.fixture
def sweep(import_benchmark):
    return import_benchmark("sweep_tiles")


@pytest.mark.parametrize("capability", tuning.TILES)
def test_every_row_is_supported_and_its_resident_blocks_fit(capability, sweep):
    for name in sweep.CASES:
        for tile in tuning.TILES[capability][name]:
            assert sweep.is_supported(name, tile)
            assert sweep.shared_bytes(name, tile) * tile.resident <= SHARED_BYTES[capability], (name, tile)


@pytest.mark.parametrize("name", ["tf32", "16 bits", "float32"])
def test_a_neighbour_is_right_and_is_what_runs(name, sweep, emulated):
    tile = random.Random(name).choice(sweep.neighbours(name, tuning.TILES[9, 0][name][-1], H100.shared_bytes)[1:])
    case, emulated.events = sweep.Case(sweep.on_gpu.matmul, (140, 72, 200), sweep.CASES[name][0], None), []
    sweep.Trial(name, tile, (case,)).check("cpu")
    assert any(repr(tile) in event[0].facts for event in emulated.events if event != "download")
    assert tile not in tuning.TILES[9, 0][name]


def test_the_fastest_tile_that_is_right_wins(sweep, monkeypatch, capsys):
    def call(_, method, trial):
        if method is sweep.Trial.check and trial.tile.rows < 64:
            raise sweep.Failure("wrong")
        return trial.tile.rows if method is sweep.Trial.seconds else None

    monkeypatch.setattr(sweep.Worker, "call", call)
    assert [tile.rows for tile in sweep.best_tiles("tf32", H100)] == [64, 128, 64]
    assert "FAILED: wrong" in capsys.readouterr().out
