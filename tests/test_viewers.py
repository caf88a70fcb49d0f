"""The real TensorBoard with the real plugin, and the trace for Perfetto. tests/browser has what needs a browser."""

import gzip
import json
import re
import socket
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import pytest

import diag
from diag.api import viewers
from tests.support.handmade import gpu_bound, host_bound
from tests.support.running import TINY, real_trace, serving, wait_until, write

pytestmark = pytest.mark.slow


def fetch(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=60) as response:
        data = response.read()
    return json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)


def operator_table(server, run):
    plugin = f"{server.address}data/plugin/pytorch_profiler"
    wait_until(lambda: run in fetch(f"{plugin}/runs")["runs"])
    (worker,) = fetch(f"{plugin}/workers?run={run}&view=Operator")
    table = fetch(f"{plugin}/operation/table?run={run}&worker={worker}&span=default&group_by=Operation")
    return {row["name"]: row for row in table["data"]}


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(diag.DiagError, match="is in use"):
        viewers.tensorboard(Path(), taken.getsockname()[1]).__enter__()


@pytest.mark.parametrize(
    ("flag", "runs"), [("--logdir=logs", ["run"]), ("--logdir_spec=old:logs,logs/run", ["old/run", "logs/run"])]
)
def test_plain_tensorboard_finds_our_tab(flag, runs):
    diag.analyze(gpu_bound().write(Path("t.json")), out="logs/run")
    command = [sys.executable, "-m", "tensorboard.main", flag, "--host=127.0.0.1", "--port=0"]
    with serving([*command, "--load_fast=false"], " at http") as (_, address):
        assert fetch(f"{address}data/plugins_listing")["diag"]["enabled"]
        assert fetch(f"{address}data/plugin/diag/runs") == runs


def test_the_plugin_reads_each_backend_of_a_live_run():
    diag.profile(write("tiny.py", TINY), backends="eager,eager", rounds=2, device="cpu", out="run")
    with viewers.tensorboard(Path("run")) as server:
        for run in ("eager", "eager-2"):
            assert operator_table(server, run)["aten::linear"]["calls"] >= 64


@pytest.mark.parametrize("is_saved", [False, True], ids=["the trace", "its run"])
def test_the_plugin_gives_operators_their_gpu_time_on_a_real_cuda_trace(is_saved):
    trace = real_trace("toyblock_h100_eager")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    on_gpu_us = sum(event["dur"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    with viewers.tensorboard(Path(diag.analyze(trace, out="run").folder) if is_saved else trace) as server:
        rows = operator_table(server, "toyblock_h100_eager").values()
    assert sum(row["device_self_duration"] for row in rows) == pytest.approx(on_gpu_us, rel=0.01)


def test_the_perfetto_copy_adds_gap_causes_and_findings_and_keeps_the_original():
    trace = host_bound()
    original = trace.write(Path("trace.json"))
    (copy,) = viewers.write_perfetto(original)
    events = json.loads(gzip.decompress(copy.read_bytes()))["traceEvents"]
    added = [event for event in events if event.get("cat") == "diag"]
    assert events[: len(trace.events)] == trace.events
    assert original.read_text() == trace.text()
    assert sum(event["dur"] for event in added if event["name"] == "launch") == 6 * 10 * 6
    assert added[-1]["args"]["code"] == "host-bound"


def test_the_perfetto_copy_does_not_count_other_backends_turns_as_python():
    results = diag.profile(write("tiny.py", TINY), backends="eager,eager", rounds=2, device="cpu", out="run")
    events = json.loads(gzip.decompress(viewers.write_perfetto(Path("run"))[0].read_bytes()))["traceEvents"]
    idle_us = Counter()
    for event in (event for event in events if event.get("cat") == "diag" and event["tid"] == 1):
        idle_us[event["name"]] += event["dur"]
    assert idle_us.pop("between traced steps (not counted)") > results.runs[0].traced.wall_us
    assert idle_us.total() == pytest.approx(results.runs[0].traced.host_us, rel=0.001)


def test_the_perfetto_copy_has_times_and_ids_that_perfetto_can_hold():
    text = gpu_bound(steps=1, kernels=1).host("helper", 0, 1, thread=-5).text()
    Path("t.json").write_text(re.sub(r'"ts": (\d+)', lambda ts: f'"ts": {1712195495000000 + int(ts[1])}.123', text))
    events = json.loads(gzip.decompress(viewers.write_perfetto(Path("t.json"))[0].read_bytes()))["traceEvents"]
    assert [(e["ts"], e["tid"]) for e in events if e["name"] == "helper"] == [(3600e6 + 0.123, 2**31 - 5)]


def test_the_perfetto_copy_trims_what_perfetto_would_drop():
    trace = gpu_bound(steps=1, kernels=1).kernel(20, 100, 50, "begins early").host("ends late", 3, 1.5)
    (copy,) = viewers.write_perfetto(trace.write(Path("trace.json")))
    events = json.loads(gzip.decompress(copy.read_bytes()))["traceEvents"]
    changed = [
        (e["name"], e["dur"], e["args"]["recorded duration"])
        for e in events
        if "recorded duration" in e.get("args", ())
    ]
    assert changed == [("work", 93, 100), ("ends late", 1, 1.5)]
