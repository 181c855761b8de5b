"""Vision and audio models of `transformers` give the same when they are compiled with our back end."""

# ruff: noqa: F811

import model_families
import pytest
import torch
import transformers
from compiled_graphs import assert_agrees, lowered  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call")

POSITION_TABLES = {"arange", "_to_copy", "index", "index_put"}
# In training, MobileNet's many batch norms of a few values each would magnify rounding errors.
CASES = [(family, "freezing" if family == "mobilenet_v2" else "training") for family in model_families.FAMILIES]
CASES += [("regnet", "inference"), ("hifigan", "freezing")]


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_family(family, mode, lowered):
    model, x = model_families.build(family)
    with torch.set_grad_enabled(mode == "training"):
        model(x)  # in which some models install hooks, in a way that Dynamo cannot trace
        assert_agrees(model if mode == "training" else model.eval(), x, options={"freezing": mode == "freezing"})
    assert lowered.left_to_pytorch() <= (POSITION_TABLES if family == "swin" else set())


@torch.no_grad()
def test_the_pretrained_resnet(lowered):
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    assert_agrees(model_families.FirstResult(model), torch.randn(1, 3, 224, 224), options={"freezing": True})
    assert not lowered.left_to_pytorch()
    assert lowered.passes() == {"Conv": 53, "Call": 1}
