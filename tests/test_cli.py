"""The command line, as far as it needs no model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import diag
from diag.rules.catalogue import CATALOGUE, as_markdown
from tests.support.handmade import host_bound, steady
from tests.support.running import ROOT, TINY, cli, cli_json, write


def test_help_and_analysis_never_import_torch():
    steady().write(Path("trace.json"))
    code = (
        "import sys, diag; from diag.cli.main import cli\n"
        "assert 'numpy' not in sys.modules\n"
        "for words in ('--help', 'profile --help', 'analyze trace.json', 'compare trace.json trace.json'):\n"
        "    cli.main(words.split(), standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


def test_json_is_one_document_with_the_promised_keys_and_is_saved():
    document = cli_json("analyze", steady().write(Path("trace.json")), "--out", "run")
    (run,) = document["runs"]
    assert document == json.loads(Path("run/results.json").read_text())
    assert (document["schema_version"], document["comparisons"], document["trials"]) == (1, [], [])
    assert (run["status"], run["timing"], run["bound"], run["traced"]["steps"]) == ("ok", None, "launch", 6)
    assert {"wall_us", "queued_us", "residual_us", "host", "host_thread"} <= run["step"].keys()
    assert {"code", "basis", "file", "line", "cost_us", "message", "fix"} <= run["findings"][0].keys()
    assert {"change", "step_us", "range_us"} <= run["predictions"][0].keys()


def test_an_earlier_run_is_never_overwritten():
    trace = steady().write(Path("trace.json"))
    cli("analyze", trace, "--out", "run")
    before = Path("run/results.json").read_bytes()
    assert "never overwritten" in cli("analyze", trace, "--out", "run", status=2).stderr
    assert Path("run/results.json").read_bytes() == before
    cli("analyze", trace), cli("analyze", trace)
    assert len(list(Path("diag-runs").iterdir())) == 2


def test_the_report_fits_80_columns_and_any_encoding():
    trace = host_bound(name="void very::long<" + "template, " * 40 + ">()").write(Path("trace.json"))
    text = cli("analyze", trace, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert text.startswith("trace takes 500 us per step, limited by host code")
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_names_stay_text_in_the_terminal_and_in_markdown():
    name = "\x1b[2J[bold]<img src=x>|![a](b) @all"
    results = diag.analyze(steady(name=name).write(Path("a.json")), out="run")
    assert "[bold]<img src=x>" in results.report(verbose=True)
    assert "\x1b" not in results.report(verbose=True)
    diag.analyze(steady().write(Path("<b>[x](y).json")), out="named")
    assert r"&lt;b&gt;\[x\](y)" in Path("named/report.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("profile absent.py", "absent.py does not exist"),
        ("profile syntax.py", "syntax.py:2: SyntaxError"),
        ("profile tiny.py --backends eager,thundr", "Did you mean 'thunder'?"),
        ("profile tiny.py --backends compile+thunder", "only one of them"),
        ("profile tiny.py --device tpu", "Unknown device"),
        ("profile tiny.py --padded", "for hf: targets only"),
        ("check tiny.py --fail-on graph-brake", "Did you mean 'graph-break'?"),
        ("sweep tiny.py --batch-size 1,x", "not a valid integer"),
        ("analyze absent.json", "does not exist"),
        ("analyze tiny.py", "not a trace"),
        ("run absent.py", "does not exist"),
        ("nsys tiny.py --nsys /no/nsys", "nsys was not found"),
        ("analyse x", "Did you mean 'analyze'?"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_nothing(words, message):
    write("tiny.py", TINY), write("syntax.py", "import torch\ndef broken(:\n")
    done = cli(*words.split(), status=2)
    assert message in done.stderr
    assert (done.stdout, Path("diag-runs").exists()) == ("", False)


def test_explain_and_the_docs_come_from_one_source():
    assert (ROOT / "docs/findings.md").read_text() == as_markdown(), "run `make docs`"
    assert CATALOGUE["host-sync"].fix in " ".join(cli("explain", "host-sync").stdout.split())
    assert set(CATALOGUE) <= set(cli("explain").stdout.split())


def test_the_docs_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
