"""Hub models, pipelines and the further backends, with the real libraries."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

import diag
from diag.recording.options import Options
from diag.recording.targets import load_target
from diag.recording.worker.loop import Loop
from tests.support.handmade import codes
from tests.support.running import SAMPLES, TINY, cli_json, write

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
QUICK = {"rounds": 2, "device": "cpu"}
LLAMA, GPTJ, VIT = (f"hf:{SAMPLES}/configs/{name}" for name in ("llama", "gptj", "vit"))


def one_step(target, **options):
    workload = load_target(target, Options(**options), CPU)
    loop = Loop(workload, CPU, sync_each_step=False, mark_step=False)
    loop.run(1)
    return workload, loop.result


@cache
def hub_is_reachable():
    import huggingface_hub

    try:
        return bool(huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json"))
    except OSError:
        return False


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("distilbert/distilgpt2", {"seq_len": 8, "batch_size": 2}, (2, 8, 50257)),
        ("distilbert/distilgpt2", {"seq_len": 8, "task": "generate", "new_tokens": 3}, (1, 11)),
        ("google-t5/t5-small", {"seq_len": 8}, (1, 8, 32128)),
        ("google-t5/t5-small", {"seq_len": 8, "task": "generate", "new_tokens": 3}, (1, 4)),
        ("openai/whisper-tiny", {"seq_len": 4}, (1, 4, 51865)),
        ("distilbert/distilbert-base-uncased", {"seq_len": 8, "random_weights": True}, (1, 8, 30522)),
    ],
)
def test_hub_models_get_the_right_inputs(name, options, shape):
    if not hub_is_reachable():
        pytest.skip("the Hugging Face hub cannot be reached")
    output = one_step(f"hf:{name}", **options)[1]
    assert getattr(output, "logits", output).shape == shape


@pytest.mark.parametrize("target", [LLAMA, GPTJ, VIT])
def test_a_config_alone_trains_in_any_precision(target):
    workload, loss = one_step(target, random_weights=True, task="train", dtype="bfloat16", batch_size=2)
    assert (workload.model.dtype, loss.isfinite().item()) == (torch.bfloat16, True)


def test_padded_masks_and_the_static_cache():
    options = {"task": "generate", "padded": True, "static_cache": True, "batch_size": 2, "seq_len": 8, "new_tokens": 2}
    workload, tokens = one_step(LLAMA, random_weights=True, **options)
    assert workload.inputs[0]["attention_mask"].tolist() == [[0] * 2 + [1] * 6, [0] * 4 + [1] * 4]
    assert tokens.shape == (2, 10)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "no such folder"),
        ({"model_type": "unheard-of"}, "does not support its architecture"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "--trust-remote-code"),
    ],
)
def test_a_model_that_cannot_be_loaded_points_to_the_file_form(config, message):
    if config:
        write("./local/model/here/config.json", json.dumps(config))
    with pytest.raises(diag.DiagError, match=f"{message}.*get_model"):
        one_step("hf:./local/model/here")


def test_generate_really_compiles_and_attention_really_changes():
    options = {"task": "generate", "random_weights": True, "seq_len": 8, "new_tokens": 3, "static_cache": True}
    plain, compiled = diag.profile(LLAMA, backends="eager-attention,sdpa+compile:eager", **options, **QUICK).runs
    assert compiled.outputs.status == "match"
    assert compiled.step.host.guards_us > 0 == plain.step.host.guards_us
    assert not {"not-compiled", "backend-no-effect"} & {*codes(plain), *codes(compiled)}
    assert [any("scaled_dot" in row.name for row in run.kernels) for run in (plain, compiled)] == [False, True]
    assert plain.metrics["tokens_per_s"] == pytest.approx(3e6 / plain.timing.median_us)
    assert plain.metrics["first_token_us"] > 0


def test_quantising_leaves_both_eager_runs_the_same():
    first, quantised, second = diag.profile(SAMPLES / "mlp.py", backends="eager,int8,eager", **QUICK).runs
    assert (second.outputs.status, second.outputs.max_abs_error) == ("match", 0)
    assert {row.name: row.count for row in first.kernels} == {row.name: row.count for row in second.kernels}
    assert 0 < quantised.outputs.relative_error < quantised.outputs.tolerance
    assert "backend-no-effect" not in codes(quantised)


def test_exported_and_custom_backends_match_and_opaque_work_is_unknown(monkeypatch):
    write("plugin/doubler.py", "def apply(model):\n    return lambda x: model(x) * 2 / 2\n")
    write("plugin/doubler-1.dist-info/METADATA", "Name: doubler\nVersion: 1\n")
    entry = write("plugin/doubler-1.dist-info/entry_points.txt", "[diag.backends]\ndoubled = doubler:apply\n")
    monkeypatch.syspath_prepend(entry.parents[1])
    monkeypatch.setenv("PYTHONPATH", str(entry.parents[1]), prepend=os.pathsep)
    backends = f"eager,onnxruntime,aoti,doubled,{SAMPLES}/custom_backend.py:fused"
    _, onnx, *others = diag.profile(SAMPLES / "mlp.py", backends=backends, **QUICK).runs
    assert [(run.error, run.outputs.status) for run in (onnx, *others)] == [(None, "match")] * 4
    assert (onnx.bound, onnx.step.kernel_us) == ("unknown", 0)
    assert any(call.name == "example::mlp" and call.kernel_us > 0 for call in others[2].calls)


def test_a_backend_with_nothing_to_change_says_so():
    write("conv.py", TINY.replace("Linear(16, 32)", "Conv1d(8, 8, 1)").replace("Linear(32, 4)", "Tanh()"))
    (run,) = diag.profile("conv.py", backends="sdpa+int8", **QUICK).runs
    assert "backend-no-effect" in codes(run)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    subprocess.run([sys.executable, SAMPLES / "make_tiny_pipelines.py", folder], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    ("kind", "class_name"),
    [
        ("text-to-image", "StableDiffusionPipeline"),
        ("image-to-image", "StableDiffusionImg2ImgPipeline"),
        ("inpainting", "StableDiffusionInpaintPipeline"),
        ("controlnet", "StableDiffusionControlNetPipeline"),
        ("if", "IFPipeline"),
    ],
)
def test_each_pipeline_kind_runs(kind, class_name, pipelines):
    options = {"pipeline": kind, "inference_steps": 2, "controlnet": kind == "controlnet" and f"{pipelines}/controlnet"}
    workload, output = one_step(f"diffusers:{pipelines}/{'if' if kind == 'if' else 'sd'}", **options)
    assert type(workload.model).__name__ == class_name
    assert len(workload.modules()) == (2 if kind == "controlnet" else 1)
    assert output is not None


def test_a_pipeline_reports_iterations_and_components_with_its_denoiser_compiled(pipelines):
    (run,) = diag.profile(f"diffusers:{pipelines}/sd", backends="compile:eager", inference_steps=2, **QUICK).runs
    assert run.metrics["iterations_per_s"] > 0
    assert {"unet", "vae", "text_encoder"} <= run.components_us.keys()
    assert (run.step.host.guards_us > 0, "not-compiled" in codes(run)) == (True, False)


def test_doctor_lists_backends_and_tools_with_remedies():
    checks = {check["name"]: check for check in cli_json("doctor")["checks"]}
    assert all(checks[name]["ok"] for name in ("eager", "thunder", "int8", "onnxruntime", "tensorboard"))
    assert checks["cudagraph"]["ok"] == checks["GPU"]["ok"] == torch.cuda.is_available()
    assert checks["nsys"]["detail"]
