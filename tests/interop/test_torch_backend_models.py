"""Models of `transformers` give the same when they are compiled with our back end."""

# ruff: noqa: F811

import copy
from pydoc_data.topics import topics

import model_families
import pytest
import torch
import transformers
from compiled_graphs import assert_agrees, assert_same, lowered, stages  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Dynamo detected a call")]

LANGUAGE_MODEL, FREEZING = "distilbert/distilgpt2", {"freezing": True}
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


@pytest.mark.parametrize("family", model_families.TEXT_FAMILIES)
def test_a_text_family_trains(family, lowered):
    assert_agrees(*model_families.build(family))
    assert lowered.passes(0)["Attention"] == lowered.passes(1)["AttentionGradient"] == 1
    assert stages() == [1, 1]


def pretrained(kind, name, **options):
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")


def padded_batch(name, **options):
    texts = ["In a hole in the ground there", "Once"]
    return pretrained("AutoTokenizer", name, **options)(texts, padding=True, return_tensors="pt")


@torch.no_grad()
def test_the_pretrained_sentence_encoder(lowered):
    model, batch = pretrained("AutoModel", name := "sentence-transformers/all-MiniLM-L6-v2"), padded_batch(name)
    fast = torch.compile(model, backend="hotloop", options={"freezing": True})
    assert_same(([*fast(**batch).values()], []), ([*model(**batch).values()], []))
    assert lowered.passes()["Attention"] == 6


def assert_generates_the_same(model, lowered, **inputs):
    """Six steps, of which the last four share one program."""
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**inputs, **options)
    model.forward = torch.compile(model.forward, backend="hotloop")
    found = model.generate(**inputs, **options)
    assert torch.equal(found.sequences, expected.sequences)
    assert_same((found.logits, []), (expected.logits, []), strides=False)
    assert sum("Matmul" in lowered.passes(index) for index in range(len(lowered))) == 3


@pytest.fixture(scope="module")
def language_model():
    return pretrained("AutoModelForCausalLM", LANGUAGE_MODEL)


@torch.no_grad()
def test_the_pretrained_language_model(language_model, lowered):
    batch = padded_batch(LANGUAGE_MODEL, padding_side="left", pad_token="<|endoftext|>")
    assert_generates_the_same(copy.copy(language_model), lowered, **batch)


@torch.no_grad()
def test_narrow_weights_keep_the_language_models_perplexity(language_model, lowered):
    """The text is the start of "Objects, values and types" in Python's language reference."""
    text = " ".join(topics["objects"].split())
    tokens = pretrained("AutoTokenizer", LANGUAGE_MODEL)(text, return_tensors="pt").input_ids[:, :1000]

    def perplexity(model):
        logits = model(tokens, use_cache=False).logits
        return float(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).exp())

    exact = perplexity(language_model)
    for weights, share in ("bfloat16", 0.01), ("int8", 0.03):
        found = perplexity(torch.compile(language_model, backend="hotloop", options=FREEZING | {"weights": weights}))
        assert abs(found / exact - 1) < share, (weights, found, exact)


@torch.no_grad()
def test_the_pretrained_speech_recogniser(lowered):
    model = pretrained("WhisperForConditionalGeneration", name := "openai/whisper-tiny")
    sounds = [torch.sin(torch.arange(length) ** 1.3 / 50).numpy() for length in (16000, 9000)]
    features = pretrained("AutoFeatureExtractor", name)(sounds, sampling_rate=16000, return_tensors="pt").input_features
    encoder = model.get_encoder()
    expected = model.generate(features, language="en", max_new_tokens=4), encoder(features)[0]
    encoder.forward, model.forward = (torch.compile(part.forward, backend="hotloop") for part in (encoder, model))
    assert torch.equal(model.generate(features, language="en", max_new_tokens=4), expected[0])
    assert_same(([encoder(features)[0]], []), ([expected[1]], []), 1e-3)


@torch.no_grad()
def test_the_pretrained_resnet(lowered):
    model = pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    assert_agrees(model_families.FirstResult(model), torch.randn(1, 3, 224, 224), options={"freezing": True})
    assert not lowered.left_to_pytorch()
    assert lowered.passes() == {"Conv": 53, "Call": 1}
