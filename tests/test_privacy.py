"""No argument's value, variable or secret in a URL stays in a run folder."""

from pathlib import Path

import pytest

from diag import privacy
from tests.support.handmade import host_bound
from tests.support.running import TINY, cli, cli_json, files_holding, write


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(privacy, "_arguments", [])


@pytest.mark.parametrize(
    ("typed", "saved"),
    [
        ("--token abc --lr=0.1 -v -pabc data.csv -5", "--token ? --lr=? -v -p? ? ?"),
        ("--pw --s3cr3t --lr 1", "--pw ? --lr ?"),
        ("trainer.key=abc +seed=1 YWJj== TOKEN=abc -- x", "trainer.key=? +seed=? ? ? -- ?"),
    ],
)
def test_only_the_names_of_options_are_kept(typed, saved):
    assert privacy.without_values(typed.split()) == saved.replace("?", privacy.HIDDEN).split()


@pytest.mark.parametrize(
    ("url", "saved"),
    [
        ("postgres://ada:p%40ss@db:5432/runs", "postgres://?@db:5432/runs"),
        ("s3://AKIA1:wJal/K7MD/bPx@bucket/k", "s3://?@bucket/k"),
        ("https://host/x;token=abc", "https://host/x;?"),
        ("get('https://host/a.pt?sig=abc&x=1')", "get('https://host/a.pt??')"),
        ("https://hooks.example/services/T01/a1b2c3d4e5f6a7b8c9d0e1", "https://hooks.example/services/T01/?"),
        ("https://pytorch.org/docs/main/jit.html", "https://pytorch.org/docs/main/jit.html"),
    ],
)
def test_a_url_keeps_its_host_and_loses_its_secrets(url, saved, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it holds the URL
    head, mark, tail = saved.rpartition("?")
    assert privacy.redact(url) == (head + privacy.HIDDEN + tail if mark else saved)


def test_a_message_loses_values_and_their_parts_and_source_keeps_its_words(monkeypatch):
    monkeypatch.setenv("ANY_NAME", "line-one-of-a-key\nline-two-of-a-key")
    privacy.keep_private(["--arch", "resnet50", "--password", "1234", "--config", '{"id": "inside-json"}'])
    assert privacy.redact("resnet50 1234 inside-json line-two-of-a-key").split() == [privacy.HIDDEN] * 4
    assert privacy.redact("resnet50(login('1234'))", is_source=True) == "resnet50(login('<hidden>'))"
    assert "line-t" not in privacy.quoted("x" * 10 + "line-two-of-a-key", 20)


def test_a_value_that_is_an_ordinary_name_spoils_no_code_or_message():
    import torch

    privacy.keep_private(
        ["--sort-key", "loss", "--label-key", "item", "--dtype", "float32", "--note", "try contiguous"]
    )
    assert privacy.redact("not contiguous: try contiguous") == "not contiguous: <hidden>"
    assert privacy.redact("total += loss.item()", is_source=True) == "total += loss.item()"
    assert privacy.redact(f"Tensor.item() on {torch.float32}") == "Tensor.item() on torch.float32"


def test_a_url_in_a_strangers_trace_reaches_no_report(tmp_path):
    trace = host_bound().range("fetch https://ada:hush-pass@host/x", 1, 20).write(tmp_path / "t.json")
    cli("analyze", trace, "--out", "run")
    assert files_holding("run", "hush") == []


@pytest.mark.slow
def test_a_script_that_puts_its_secrets_everywhere(monkeypatch):
    code = """
        import os, sys, torch
        given, variable = sys.argv[2], os.environ["SOME_SETTING"]
        model = torch.nn.Linear(4, 4)
        @torch.compile(backend="eager")
        def forward(x, mode):
            return model(x) + (mode == "a")
        for step in torch.utils.data.DataLoader(range(40), batch_size=None):
            with torch.profiler.record_function(f"load {given} {variable}"):
                forward(torch.ones(4), f"{given} {variable} {step % 4}"), len("s3://ada:hush-url@bucket/x")
        raise RuntimeError(f"not compiled with CUDA, {given}")
    """
    monkeypatch.setenv("SOME_SETTING", "hush-variable")
    Path("hush-tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("hush-tmp").absolute()))
    script = write("train.py", code)
    document = cli_json("run", "--out", "run", script, "--name", "hush-argument", "--key=hush", "DataLoader", status=3)
    assert document["command_line"][-5:] == [str(script), "--name", "<hidden>", "--key=<hidden>", "<hidden>"]
    assert document["runs"][0]["step"]["phases_us"]["data loading"] > 0
    assert "recompile" in [finding["code"] for finding in document["runs"][0]["findings"]]
    assert "load <hidden> <hidden>" in [row["name"] for row in document["runs"][0]["ranges"]]
    assert files_holding("run", "hush") == []


@pytest.mark.slow
def test_what_a_target_prints_or_raises(monkeypatch):
    code = """
import os
print(os.environ)
def step(model, inputs):
    step.calls = getattr(step, "calls", 0) + 1
    if step.calls > 5:
        raise OSError(f"cannot reach https://host/weights?token=hush-url as {os.environ['SOME_SETTING']}")
"""
    monkeypatch.setenv("SOME_SETTING", "hush-variable")
    (run,) = cli_json("profile", write("tiny.py", TINY + code), "--out", "run", status=3)["runs"]
    assert "cannot reach https://host/weights?<hidden> as <hidden>" in run["error"]
    assert files_holding("run", "hush") == []
