"""Pickles of version 0.1 open whole, and new pickles name nothing private."""

import copy
import copyreg
import importlib
import io
import lzma
import operator
import pickle
import re
import types

import numpy as np
import pytest
import torch
from pickled_objects import OBJECTS, USES, dumps, loads, recurrent_state, torch_model
from support import ROOT, run_python

from hotloop import _pickles_0_1, kernels
from hotloop import layers as L

FILE = ROOT / "tests" / "stored" / "version-0.1" / "objects.pickle.xz"
STORED = pickle.loads(lzma.decompress(FILE.read_bytes()))
PUBLIC = set(re.findall(r"^[\w.]+", (ROOT / "tests" / "stored" / "api.txt").read_text(), re.MULTILINE))
NOT_OURS = {"_mine", *vars(torch.nn.Module())}  # the private attributes of the users' classes, and of PyTorch's


def private_names(value):
    """Those of hotloop's modules, classes, functions and attributes that are private, and in a pickle of `value`."""
    found = set()

    class Recorder(pickle.Pickler):
        def reducer_override(self, part):
            if isinstance(part, type | types.FunctionType):
                if (path := f"{part.__module__}.{part.__qualname__}").startswith("hotloop.") and path not in PUBLIC:
                    found.add(path)
            elif any(base.__module__.startswith("hotloop.") for base in type(part).__mro__):
                reduce = copyreg.dispatch_table.get(type(part), operator.methodcaller("__reduce_ex__", 4))
                _, _, state, *_ = *reduce(part), None
                names = {name for name in (state if isinstance(state, dict) else ()) if name.startswith("_")}
                found.update(f"{type(part).__name__}.{name}" for name in names - NOT_OURS)
            return NotImplemented

    Recorder(io.BytesIO()).dump(value)
    return found - {"ScaledDense._steps"}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", STORED)
def test_a_pickle_of_version_0_1_gives_the_numbers_that_it_gave_there(name):
    use, data, expected = STORED[name]
    value = loads(use, data)
    assert private_names(value) <= {"Recurrent._sizes"}  # PyTorch restores that attribute, and nothing reads it
    # All is in float64, and another CPU or algorithm rounds in another way over some ten steps.
    np.testing.assert_allclose(USES[use](value), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", sorted(OBJECTS))
def test_a_new_pickle_names_nothing_private_and_it_and_a_copy_behave_like_the_original(name):
    make, use = OBJECTS[name]
    original = make()
    assert private_names(original) == set()
    unpickled, copied = loads(use, dumps(use, original)), copy.deepcopy(original)
    assert USES[use](unpickled) == USES[use](copied) == USES[use](original)


def test_the_search_for_private_names_finds_them():
    layer = L.DenseLayer(2)
    layer._cache = L.MultiLayerNetwork([L.DenseLayer(2)], input_shape=(3,))._formats
    assert {"DenseLayer._cache", f"{type(layer._cache).__module__}.Formats"} <= private_names(layer)


def test_an_old_pickle_opens_before_hotloop_is_imported_and_only_that_needs_the_old_names():
    code = f"""
        import pickle, sys
        assert pickle.load(open({str(FILE.with_name("mid-run.pickle"))!r}, "rb"))[0].num_params()
        assert "hotloop._pickles_0_1" in sys.modules
    """
    run_python(code)
    run_python("import sys, hotloop.training; assert 'hotloop._pickles_0_1' not in sys.modules")


def test_other_modules_and_names_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("hotloop.layers.unheard_of")
    with pytest.raises(AttributeError, match="Tally"):
        pickle.loads(b"chotloop.training.bookmark\nTally\n.")


def test_no_former_module_has_the_name_of_a_public_function():
    """Importing its stand-in would replace that function."""
    former = {f"{package}.{name}" for package, names in _pickles_0_1._MODULES.items() for name in names.split()}
    assert not former & PUBLIC


def test_shallow_copies():
    with pytest.raises(TypeError, match=r"copy it with copy\.deepcopy"):
        copy.copy(recurrent_state())
    cell = kernels.cell()(lambda x, r, h, state, p: x[0])
    assert copy.copy(cell) is cell
    convolution = torch_model()[0][0][0]
    twin = copy.copy(convolution)
    assert type(twin) is type(convolution)
    assert twin.weight is convolution.weight
