"""`hotloop bench model`, on tiny models and without Inductor. No time is asserted."""

import json
import os
import re
import sys
import textwrap
import types

import pytest
import torch
import transformers
from support import ROOT

from hotloop import _cli
from hotloop.bench import command, limits, timing
from hotloop.bench.model import contenders, hub
from hotloop.kernels.graph import profiling

PAGE = (ROOT / "docs" / "benchmarking.md").read_text()
INFERENCE, TRAINING = re.findall(r"^hotloop bench model (net\.py.*)", PAGE, re.MULTILINE)
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def _quickly_beside_the_docs_file(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=timing.time.perf_counter, sleep=float))
    monkeypatch.setattr(timing, "_TURN", 0)
    monkeypatch.setattr(command, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(limits, "_flops", lambda *_: 1e11)
    monkeypatch.setattr(limits, "_bandwidth", lambda *_: 1e10)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    yield
    torch.compiler.reset()


def run(line):
    return _cli.main(["bench", "model", *line.split(), "--seconds", "0"])


def report(capsys, line):
    assert run(f"{line} --json") == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def write(source, name="mine.py"):
    with open(name, "w") as file:
        file.write("import torch\nfrom torch import nn\n" + textwrap.dedent(source))


def failures(report):
    return {result["name"]: result["failure"] for result in report["results"]}


def test_the_docs_inference_gives_tables_a_chart_and_progress(capsys, tmp_path):
    assert run(INFERENCE) == 0
    printed = capsys.readouterr()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.out.splitlines() if line[:2] == "| "]
    names = ["torch", "onnxruntime", "hotloop accelerate", "hotloop backend", "hotloop frozen"]
    assert [row[0] for row in rows[1:6]] == names
    assert max(float(row[2][:-1]) for row in rows[1:3]) == 1
    assert all(float(row[4]) < 1e-5 for row in rows[1:6])
    assert sorted(row[:3] for row in rows[7:9]) == [
        ["matmul", "32x256 @ 256x10", "1"],
        ["matmul + epilogue", "32x64 @ 64x256", "1"],
    ]
    assert (rows[10][0], rows[10][-1]) == ("cumsum", "hotloop has no kernel for it")
    assert "[5/5] frozen" in printed.err
    assert all(text in (tmp_path / "net.svg").read_text() for text in (*names, "32x64 @ 64x256"))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_the_docs_training_step_accounts_for_its_work_and_its_time(capsys):
    made = report(capsys, TRAINING)
    assert made["model"]["inputs"] == [{"name": "x", "shape": [16, 64]}]
    eager, ours = made["results"]
    assert (eager["ratio"], ours["ratio"]) == (1, eager["seconds"] / ours["seconds"])
    assert ours["error"] < 1e-5
    profile = made["profile"]
    assert sum(node["flops"] for node in profile["nodes"]) == 2 * 16 * (2 * 64 * 256 + 3 * 256 * 10)  # x needs no dx
    for node in filter(lambda node: node["bytes"], profile["nodes"]):
        assert node["share"] == pytest.approx(max(node["flops"] / 1e11, node["bytes"] / 1e10) / node["seconds"])
    assert {"cumsum", "Adam"} <= {row["operator"] for row in profile["pytorch"]}
    assert 0 < profile["elsewhere_seconds"] < profile["seconds"]


def test_only_programs_that_are_planned_for_a_profile_log_their_nodes():
    compiled, x = torch.compile(torch.nn.Linear(64, 10), backend="hotloop"), torch.randn(32, 64)
    with torch.no_grad():
        before = compiled(x)
        with profiling.profiled() as log:
            assert torch.equal(compiled(x), before)
        compiled(x)
    assert [type(node.op).__name__ for node, _ in log] == ["Matmul"]


def test_a_convolution_runs_in_both_formats_and_its_products_are_counted(capsys):
    write("def build(): return nn.Conv2d(4, 6, 3, stride=2)")
    made = report(capsys, "mine.py:build --shape 2,4,9,7 --only torch,frozen")
    assert failures(made) == dict.fromkeys(["torch", "torch-channels-last", "frozen"])
    (node,) = (node for node in made["profile"]["nodes"] if node["flops"])
    assert (node["node"], node["flops"]) == ("conv 3x3/2", 2 * (2 * 6 * 4 * 3) * (4 * 3 * 3))


def test_a_contender_that_disagrees_or_cannot_run_is_left_out(capsys, monkeypatch):
    write("""
        class Traced(nn.Linear):
            def forward(self, x):
                print("noise")
                return super().forward(x) * x[0, 0].item()  # which the exporter takes for a constant

        def build():
            return Traced(4, 3), torch.arange(1.0, 9).reshape(2, 4)
    """)
    monkeypatch.setattr(contenders, "is_installed", lambda name: name != "openvino")
    monkeypatch.setattr(contenders, "accelerate", lambda _: 1 / 0)
    line = "mine.py:build --skip inductor,backend,frozen"
    assert failures(report(capsys, line)) == {
        "torch": None,
        "onnxruntime": "its outputs differ from PyTorch's by 7.0e+00, and --tolerance is 1.0e-03",
        "openvino": "it needs `pip install openvino`",
        "accelerate": "ZeroDivisionError: division by zero",
    }
    assert failures(report(capsys, f"{line} --tolerance 8"))["onnxruntime"] is None
    assert run("net.py:with_inputs --train --only onnxruntime") == 1
    assert "onnxruntime was left out: it is for inference only" in capsys.readouterr().out


def test_the_json_stands_alone_beside_an_operator_that_cannot_be_exported(capfd):
    write("""
        from hotloop.interop.torch import custom_op

        def copy(x, y):
            y[...] = x

        copied = custom_op(copy)

        class Net(nn.Module):
            def forward(self, x):
                return copied(x)
    """)
    made = report(capfd, "mine.py:Net --shape 2,3 --only onnxruntime,backend")
    assert "cannot export" in failures(made)["onnxruntime"]
    assert "it launches its own kernels, outside the graph" in [row["reason"] for row in made["profile"]["pytorch"]]


def test_gradients_are_compared_with_dropout_off_and_a_later_failure_is_reported(capsys, monkeypatch):
    def with_wrong_gradients(model):
        model.model[1].weight.register_hook(lambda gradient: 2 * gradient)
        return model

    def failing_later(model):
        calls = iter([None, None])
        model.register_forward_pre_hook(lambda *_: next(calls))
        return model

    def with_other_noise(model):
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(1) and None)
        return model

    write("def build(): return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Dropout())")
    for change, reason in (
        (with_wrong_gradients, "its gradients differ"),
        (failing_later, "Stop"),
        (with_other_noise, ""),
    ):
        monkeypatch.setattr(contenders, "accelerate", change)
        failure = failures(report(capsys, "mine.py:build --shape 2,5 --train --only torch,accelerate"))["accelerate"]
        assert failure.startswith(reason) if reason else failure is None


def test_nested_inputs_and_results_keep_their_places(capsys):
    write("""
        class Nested(nn.Module):
            def forward(self, x, state, scale):
                return {"y": x * scale, "state": [state[0] - state[1]["h"], None]}

        def build():
            return Nested(), (torch.randn(2, 3), (torch.randn(4), {"h": torch.arange(4), "unused": torch.ones(1)}), 0.5)
    """)
    made = report(capsys, "mine.py:build --only torch,onnxruntime --dtype float64")
    assert [given["shape"] for given in made["model"]["inputs"]] == [[2, 3], [4], [4], [1]]
    assert failures(made) == {"torch": None, "onnxruntime": None}


@pytest.mark.parametrize("mode", ["", "--train"])
def test_16_bits_are_compared_with_float32(mode, capsys):
    (result,) = report(capsys, f"net.py:with_inputs --shape 8,64 --dtype bfloat16 --only torch {mode}")["results"]
    assert 1e-4 < result["error"] < 0.1


def test_openvino_gets_the_threads_and_the_precision_and_no_telemetry(capsys, monkeypatch):
    def compile_model(path, device, settings):
        seen.update(settings, telemetry=sys.modules["openvino_telemetry"])
        return types.SimpleNamespace(get_property=lambda _: types.SimpleNamespace(get_type_name=lambda: "bf16"))

    seen, core = {}, types.SimpleNamespace(compile_model=compile_model)
    monkeypatch.setitem(sys.modules, "openvino", types.SimpleNamespace(Core=lambda: core, __spec__=os.__spec__))
    monkeypatch.setitem(sys.modules, "openvino_telemetry", os)
    made = report(capsys, "net.py:with_inputs --only torch,openvino --threads 1")
    assert failures(made)["openvino"] == "on this CPU it would compute in bf16, not in float32"
    assert (seen["INFERENCE_PRECISION_HINT"], seen["INFERENCE_NUM_THREADS"], seen["telemetry"]) == ("f32", 1, None)
    assert made["machine"]["threads"] == torch.get_num_threads() == 1


def test_a_name_in_a_chart_stays_text(capsys, tmp_path):
    (tmp_path / "net.py").rename(tmp_path / r"$\no$.py")
    report(capsys, r"$\no$.py:with_inputs --only torch --chart net.svg")
    assert r"$\no$.py:with_inputs" in (tmp_path / "net.svg").read_text()


def test_a_saved_hugging_face_model_keeps_its_head(capsys):
    transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **TINY)).save_pretrained("bert")
    made = report(capsys, "bert --shape 2,7 --only torch,frozen")
    assert (made["model"]["class"], failures(made)["frozen"]) == ("BertForSequenceClassification", None)
    (attention,) = (node for node in made["profile"]["nodes"] if node["node"] == "attention")
    assert attention["flops"] == 2 * 2 * (2 * 7 * 7 * 16)
    for shapes, message in ("7", "must be batch,tokens for input_ids"), ("1,7 --shape 1,7", "takes only input_ids"):
        assert run(f"bert --shape {shapes}") == 1
        assert message in capsys.readouterr().err


PAIR = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 2))}


@pytest.mark.parametrize(
    ("family", "options", "given", "expected"),
    [
        ("ViT", TINY | {"image_size": 32}, [], {"pixel_values": (1, 3, 32, 32)}),
        ("Wav2Vec2", TINY | {"conv_dim": [4] * 7}, [], {"input_values": (1, 16000)}),
        (
            "Whisper",
            PAIR | {"d_model": 8, "max_source_positions": 5},
            [],
            {"input_features": (1, 80, 10), "decoder_input_ids": (1, 32)},
        ),
        ("T5", {"d_model": 8, "num_layers": 1}, [(3, 5)], {"input_ids": (3, 5), "decoder_input_ids": (3, 32)}),
        (
            "CLIP",
            {"text_config": TINY, "vision_config": TINY | {"image_size": 64}},
            [],
            {"input_ids": (1, 77), "pixel_values": (1, 3, 64, 64)},
        ),
    ],
)
def test_a_hugging_face_model_tells_its_inputs(family, options, given, expected):
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**options)).eval()
    _, inputs = hub.with_inputs(model, given).timed
    assert {name: x.shape for name, x in inputs.items() if name != "use_cache"} == expected
    assert model(**inputs)[0].isfinite().all()


def test_a_models_own_code_is_not_run(capsys, tmp_path):
    (folder := tmp_path / "custom").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}))
    (folder / "code.py").write_text("open('ran', 'w').close()")
    assert run("custom") == 1
    assert "needs code of its own, which is never run" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net.py", "must be named as file.py:function"),
        ("none.py:build", "there is no file none.py"),
        ("net.py:make", "net.py has no function make; it defines Net, build, with_inputs"),
        ("net.py:build", "returns no example inputs, so give --shape"),
        ("net.py:build --shape 2,5", "fails on inputs of shape 2,5: RuntimeError: mat1 and mat2"),
        ("net.py:with_inputs --shape 2,64 --shape 3", "--shape is given 2 times"),
        ("net.py:build --only torch --skip torch", "leave no contender"),
        ("net.py:build --threads 5000", "--threads must be at most"),
        ("mine.py:number", "must return a torch.nn.Module, or one and its inputs; got int"),
        ("mine.py:broken", "mine.py, line 4: ModuleNotFoundError: No module named 'no_such_package'"),
        ("mine.py:plain --shape 3 --train", "--train needs a model with parameters"),
        ("./nowhere", "./nowhere is no folder"),
        (".", "the folder . has no config.json"),
    ],
)
def test_a_mistake_is_named(line, message, capsys):
    write("def number(): return 3\ndef broken(): import no_such_package\ndef plain(): return nn.ReLU()")
    assert run(line) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("package", "line"), [("torch", "net.py:build"), ("transformers", "someone/model")])
def test_a_missing_package_is_named(package, line, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package, None)
        assert run(line) == 1
    assert re.search(f"pip install .*{package}", capsys.readouterr().err)
