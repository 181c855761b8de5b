"""Saves of one path clear what killed ones have left, and never disturb each other."""

import signal
import threading

import pytest
from loops import contents, epoch_in, identity
from support import run_python

import hotloop
from hotloop.optim.replacing import replacing


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_save_clears_what_killed_saves_of_that_path_have_left(tmp_path):
    """A limit on the size of files kills a process half way through its write."""
    code = """
        import resource, signal
        import hotloop
        net = hotloop.layers.MultiLayerNetwork([hotloop.layers.DenseLayer(500)], input_shape=(500,))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        hotloop.save("model", net)
    """
    assert run_python(code, check=False, cwd=tmp_path).returncode == -signal.SIGXFSZ
    (left,) = tmp_path.iterdir()
    (tmp_path / ".model.tmp").write_text("the user's")
    hotloop.save("other", identity()[0])
    assert left.exists()
    hotloop.save("model", identity()[0])
    assert sorted(contents(tmp_path)) == [".model.tmp", "model", "other"]


def test_a_save_leaves_a_live_one_of_the_same_path_alone(tmp_path):
    with replacing("model") as partial:
        partial.write_text("slow")
        hotloop.save("model", identity()[0])
        assert epoch_in("model") == 1
    assert contents(tmp_path) == {"model": b"slow"}


@pytest.mark.parametrize("has_a_file", [False, True])
def test_a_save_clears_a_folder_that_has_no_lock(has_a_file, tmp_path):
    """A writer leaves one if it is killed just after making its folder, or while removing it."""
    with replacing("model") as partial:
        pass
    partial.parent.mkdir()
    if has_a_file:
        partial.touch()
    hotloop.save("model", identity()[0])
    assert list(contents(tmp_path)) == ["model"]


def test_writers_of_one_path_do_not_disturb_each_other(tmp_path):
    written = []

    def write(text):
        for _ in range(150):
            with replacing("file") as partial:
                partial.write_text(text)
            written.append(text)

    threads = [threading.Thread(target=write, args=(text,)) for text in "abcdefgh"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(written), list(contents(tmp_path))) == (1200, ["file"])
