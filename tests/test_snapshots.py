"""Whole reports, in every medium. After a deliberate change: pytest tests/test_snapshots.py --snapshot-update"""

import re
from pathlib import Path

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

import diag
from diag.report.markdown import as_markdown
from diag.report.page import as_page
from tests.support.handmade import gpu_bound, host_bound
from tests.support.running import ROOT

SAVED = ROOT / "tests/saved/format-1/sweep"


class Text(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    file_extension = "txt"


def comparison():
    return diag.compare(gpu_bound(length=20).write(Path("fast.json")), host_bound().write(Path("slow.json")))


def simulated():
    trace = host_bound(deviceProperties=[{"id": 0, "name": "Tesla T4 (simulated)"}])
    return diag.analyze(trace.write(Path("trace.json")))


def verbose(results):
    return results.report(verbose=True)


def page_body(results):
    return re.sub(r"<script.*?</script>", "", as_page(results).partition("<main>")[2], flags=re.DOTALL)


REPORTS = {
    "comparison": comparison,
    "simulated": simulated,
    "profile": lambda: diag.load(SAVED / "cells/b2"),
    "sweep": lambda: diag.load(SAVED),
}


@pytest.mark.parametrize(
    "render", [str, verbose, as_markdown, page_body], ids=["terminal", "verbose", "markdown", "page"]
)
@pytest.mark.parametrize("name", REPORTS)
def test_report(name, render, snapshot):
    results = REPORTS[name]()
    results.created, results.diag_version = "DATE", "VERSION"
    assert render(results) == snapshot(extension_class=Text)
