"""`diag check`: each sample's finding at the right line before its fix, and silence after it."""

import os
import subprocess
import sys

import pytest

import diag
from diag.recording.installed import installed_as
from tests.support import faults
from tests.support.handmade import codes, only
from tests.support.running import FAULTS, TINY, cli, marked_line, write

pytestmark = [pytest.mark.slow, pytest.mark.probes]
EXPECTED = faults.COMPILER | faults.CUDA_GRAPHS | faults.OTHERS
WORDS = {
    "recompile": "self.size changed from 3 to 4",
    "loop_break": "inside a loop, so all of forward() runs eagerly",
    "graph_break": "The branch reads a tensor's value",
}


def check(target):
    (run,) = diag.check(target).runs
    assert (run.error, run.warnings, run.timing) == (None, [], None)
    return run


@pytest.mark.parametrize("name", EXPECTED)
def test_the_fault_is_found_at_its_line_and_the_fix_is_silent(name):
    file = FAULTS / f"{name}.py"
    found = only(check(file), EXPECTED[name])
    assert (found.file, found.line) == (str(file), marked_line(file))
    assert "<- the fault" in found.source
    assert WORDS.get(name, "") in found.message
    assert found.basis == ("observed" if name in faults.COMPILER else "predicted")
    assert check(FAULTS / f"{name}_fixed.py").findings == []


def test_a_training_step_is_silent():
    assert diag.check(write("tiny.py", TINY), task="train").runs[0].findings == []


@pytest.mark.parametrize("folder", ["site-packages", "vendor", "."])
def test_a_break_in_a_library_has_both_lines_and_trips_the_gate(folder):
    write(f"{folder}/shelf.py", "def helper(x):\n    print('hello')\n    return x + 1\n")
    if folder != "site-packages":  # as `pip install --target` leaves it
        write(f"{folder}/shelf-1.0.dist-info/RECORD", "shelf.py,,\n")
    code = f"import sys, torch\nsys.path.append('{folder}')\nimport shelf\ninputs = torch.ones(2)\n"
    write("model.py", code + "def model(x):\n    return shelf.helper(x * 2) * 3\n")
    report = cli("check", "model.py", "--fail-on", "graph-break", status=1).stdout
    assert report.count("graph-break") == 1
    assert "1. graph-break   model.py:6" in report
    assert "In shelf.py:2" in report


def test_a_library_is_known_by_its_record_even_off_the_import_path():
    write("vendor/shelf-1.0.dist-info/RECORD", "space/shelf/__init__.py,,\n")
    assert installed_as(str(write("vendor/space/shelf/__init__.py", ""))) == "space/shelf/__init__.py"
    assert installed_as(str(write("vendor/mine.py", ""))) is None


def test_a_suppressed_compiler_error_is_a_fallback():
    code = """
        import torch
        torch._dynamo.config.suppress_errors = True
        def broken_backend(graph, inputs):
            raise RuntimeError("no lowering")
        inputs = torch.ones(2)
        @torch.compile(backend=broken_backend)
        def model(x):
            return x + 1
    """
    run = check(write("model.py", code))
    assert (codes(run), "no lowering" in run.findings[0].message) == (["compile-fallback"], True)


def test_a_probe_that_meets_an_unknown_layout_says_so_and_the_run_goes_on():
    write("tiny.py", TINY)
    moved = "import torch._dynamo\ndel torch._dynamo.convert_frame.get_and_maybe_log_recompilation_reasons\n"
    write("later/sitecustomize.py", moved)
    environment = os.environ | {"PYTHONPATH": f"later{os.pathsep}{os.environ['PYTHONPATH']}"}
    report = " ".join(cli("check", "tiny.py", env=environment).stdout.split())
    assert "without timing it. ! diag cannot see recompiles here (AttributeError" in report
    cli("check", "tiny.py", "--fail-on", "recompile", env=environment, status=3)


HEALTHY = {
    "ViT": "ViTModel(ViTConfig(image_size=32, **bert)), torch.randn(1, 3, 32, 32)",
    "GPT-2": "GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=2, use_cache=False)), tokens",
    "T5": "T5Model(T5Config(d_model=32, d_ff=32, num_layers=2)), dict(input_ids=tokens, decoder_input_ids=tokens)",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_get_no_compiler_finding_that_torchs_logs_lack(name):
    code = f"""
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5Model, ViTConfig, ViTModel
        bert = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
        tokens = torch.randint(5, 100, (2, 8))
        model, inputs = {HEALTHY[name]}
        if __name__ == "__main__":
            compiled = torch.compile(model.eval(), backend="eager")
            with torch.no_grad():
                for _ in range(3):
                    compiled(**inputs) if isinstance(inputs, dict) else compiled(inputs)
    """
    found = set(codes(check(write("model.py", code))))
    if found:
        logging = os.environ | {"TORCH_LOGS": "graph_breaks,recompiles"}
        log = subprocess.run([sys.executable, "model.py"], env=logging, capture_output=True, text=True).stderr
        found -= {
            code for code, words in (("graph-break", "Graph break"), ("recompile", "Recompiling")) if words in log
        }
    assert found == set()


def test_a_counter_reaches_the_recompile_limit():
    code = """
        import torch
        class Model(torch.nn.Module):
            calls = 0
            def forward(self, x):
                self.calls += 1
                return x / self.calls
        inputs = torch.ones(2, 4)
    """
    assert "self.calls" in only(diag.check(write("counter.py", code)).runs[0], "recompile-limit").message


def test_a_recurrent_layer_gets_advice_that_can_be_followed():
    file = write("lstm.py", "import torch\nmodel, inputs = torch.nn.LSTM(4, 4), torch.ones(2, 4)\n")
    assert "allow_rnn" in only(diag.check(file).runs[0], "graph-break").fix
