"""Layers, shapes, memory and fused kernels in live runs, and the backends that change precision or layout."""

import json
from pathlib import Path

import pytest

import diag
from tests.support.handmade import only
from tests.support.running import SAMPLES, cli, write

pytestmark = pytest.mark.slow
CONVOLVING = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False))
        self.head = torch.nn.Linear(14, 100, bias=False)
    def forward(self, x):
        return self.head(self.body(x).sin() * 2)
model, inputs = Net(), torch.randn(4, 3, 16, 16)
"""


def test_training_is_divided_by_layer_and_its_memory_by_purpose():
    (run,) = diag.profile(write("m.py", CONVOLVING), task="train", rounds=2, device="cpu").runs
    layers = {layer.name: layer for layer in run.layers}
    assert layers["head"].flops == 3 * 2 * (4 * 8 * 14) * 14 * 100
    assert layers["body"].flops == layers["body.0"].flops == 2 * 2 * (4 * 14 * 14) * (8 * 3 * 3 * 3)
    assert 0 < layers["head"].backward_us < layers["head"].kernel_us < layers["Net"].kernel_us
    weights = 4 * (8 * 3 * 3 * 3 + 14 * 100)
    assert (run.memory.parameters_bytes, run.memory.gradients_bytes) == (weights, weights)
    assert run.memory.optimizer_bytes == pytest.approx(2 * weights, abs=16)
    assert run.memory.activations_bytes > 4 * 4 * 8 * 14 * 100


def test_autocast_and_channels_last_join_a_compiler_whose_kernels_have_their_lines():
    file = write("m.py", CONVOLVING)
    _, cast, compiled = diag.profile(file, backends="eager,autocast,channels-last+compile", rounds=2, device="cpu").runs
    assert (cast.outputs.status, compiled.outputs.status) == ("match", "match")
    assert {row.dtype for row in cast.operator_shapes if row.name == "aten::convolution"} == {"bfloat16"}
    (fused,) = (kernel for kernel in compiled.fused_kernels if "sin" in kernel.name)
    assert ("aten.sin.default" in fused.operators, fused.file.endswith(".py")) == (True, True)
    assert any(line.endswith("m.py:9") for line in fused.lines)


def test_generate_has_a_prefill_and_a_time_per_token():
    options = {"task": "generate", "random_weights": True, "new_tokens": 4, "rounds": 2, "device": "cpu"}
    (run,) = diag.profile(f"hf:{SAMPLES}/configs/gptj", **options).runs
    assert [(kind.name, kind.count) for kind in run.step_kinds] == [("prefill", 1), ("decode", 3)]
    assert 0 < run.metrics["time_per_output_token_us"] < run.time_us() / 2


def test_elementwise_work_in_the_backward_pass_is_put_at_its_forward_line_and_tiny_weights_are_seen():
    script = """
        import torch
        torch.set_num_threads(1)
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.sound, self.decayed = torch.nn.Linear(4, 256), torch.nn.Linear(4, 4)
                self.decayed.weight.data[0] = 1e-40
            def forward(self, x):
                x = self.sound(x)
                return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x * x * x)))
        model, x = Model(), torch.ones(2048, 4)
        for step in range(40):
            loss = model(x).sum()
            loss.backward()
    """
    cli("run", "--stop", "--out", "run", write("train.py", script))
    assert only(diag.load("run").runs[0], "unfused-elementwise").line == 11
    weights = json.loads(Path("run/runs/script/evidence.json").read_text())["hardware"]["denormal_weights"]
    assert [(weight["name"], weight["share"]) for weight in weights] == [("decayed.weight", 0.25)]
