"""A layer can be read from its own file and one base, and is still all that its users take it for."""

import dataclasses
import inspect

import pytest

from hotloop import layers as L

PUBLIC = [getattr(module, name) for module in (L, L.preprocessors) for name in module.__all__]
UNITS = [kind for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, L.Layer | L.GraphVertex)]
# The public classes that others derive from, which `isinstance` shows to users.
PUBLIC_BASES = {
    L.BaseOutputLayer, L.OutputLayer, L.RecurrentLayer, L.LSTM, L.DepthwiseConvolution2DLayer, L.SameDiffLayer,
    L.SameDiffGraphVertex,
}  # fmt: skip


@pytest.mark.parametrize("kind", UNITS, ids=lambda kind: kind.__name__)
def test_a_class_has_one_base_and_at_most_one_family_which_is_in_its_own_file(kind):
    *descendants, base, top = kind.__mro__
    assert (base, top) in ((L.Layer, object), (L.GraphVertex, object))
    families = [ancestor for ancestor in descendants[1:] if ancestor not in PUBLIC_BASES]
    assert len(families) <= 1
    assert all(f"\nclass {kind.__name__}(" in inspect.getsource(inspect.getmodule(family)) for family in families)


@pytest.mark.parametrize("base", [L.Layer, L.GraphVertex])
def test_both_bases_are_trainable_and_take_the_same_settings(base):
    assert issubclass(base, L.Trainable)
    assert {name for name in dir(L.Trainable) if not name.startswith("_")} <= set(vars(base))
    assert [*inspect.signature(base).parameters][:13] == [*inspect.signature(L.Layer).parameters][:-1]


@pytest.mark.parametrize("base", [L.Layer, L.GraphVertex])
def test_a_users_class_must_have_both_passes(base):
    class Half(base):
        def output_shape(self, shape):
            return shape

        def forward(self, x, training=False):
            return x

    with pytest.raises(TypeError, match=r"abstract method '?backward"):
        Half()


def test_an_option_that_a_user_declares_again_keeps_its_check():
    @dataclasses.dataclass(eq=False)
    class Wide(L.DenseLayer):
        n_out: int = 100

    with pytest.raises(ValueError, match="n_out must be at least 1, got 0"):
        Wide(0)
