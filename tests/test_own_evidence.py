"""A run folder holds its own evidence, so that it never changes and can be moved or sent."""

import gzip
import json
import shutil
from pathlib import Path

import msgspec
import pytest
import zstandard

import diag
from diag.api import viewers
from tests.support.handmade import as_the_first_release_saved_it, gpu_bound, host_bound
from tests.support.running import ROOT, cli, real_trace


def diagnosis(results):
    return [msgspec.structs.replace(run, trace=None, source=None) for run in results.runs]


def kernels_in(copy):
    return {
        event["name"]
        for event in json.loads(gzip.decompress(copy.read_bytes()))["traceEvents"]
        if event.get("cat") == "kernel"
    }


@pytest.mark.parametrize(
    "name", [None, "mlptrain_5080_memory", "h100_2gpu_fsdp_trimmed", "hta_cpu_only", "nanogpt_ranks"]
)
def test_the_kept_events_give_the_same_diagnosis_in_less_space(name):
    trace = real_trace(name) if name else host_bound(steps=200).write(Path("t.json"))
    first = diag.analyze(trace, out="run")
    kept = sorted(Path("run/runs").glob("*/*"))
    assert diagnosis(diag.analyze(*kept)) == diagnosis(first)
    assert sum(file.stat().st_size for file in kept) < sum(file.stat().st_size for file in (trace, *trace.glob("*")))


def test_a_run_outlives_its_trace_and_its_place():
    diag.analyze(gpu_bound(name="old").write(Path("t.json")), steps=3, out="before")
    host_bound(name="new").write(Path("t.json"))
    diag.compare("before", "t.json", out="both")
    Path("t.json").unlink()
    Path("elsewhere").mkdir()
    before, both = (Path(shutil.move(name, "elsewhere")) for name in ("before", "both"))
    (again,), (whole,) = diag.analyze(before).runs, diag.analyze(before, window="all").runs
    assert (again.traced.steps, again.warnings, whole.traced.steps, whole.kernels[0].name) == (3, [], 1, "old")
    shutil.rmtree(before)
    assert list(map(kernels_in, viewers.write_perfetto(both))) == [{"old"}, {"new"}]
    assert len(viewers.write_perfetto(Path(shutil.make_archive("sent", "zip", both)))) == 2


def test_nothing_but_events_is_kept():
    trace = host_bound(host_name="a-private-host", traceName="/home/someone/secret")
    trace.host("aten::add", 1, 1, token="a-private-argument")
    diag.analyze(trace.write(Path("t.json")), trace.write_nsys(Path("t.sqlite"), secret="API_KEY=private"), out="run")
    files = [file for file in Path("run").rglob("*") if file.is_file()]
    contents = [zstandard.open(file).read() if file.suffix == ".zst" else file.read_bytes() for file in files]
    assert sum(file.suffix == ".zst" for file in files) == 2
    assert not [content for content in contents if b"private" in content or b"secret" in content]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda trace: None, None),
        (lambda trace: host_bound().write(trace), "has been modified since"),
        (lambda trace: Path("older.json").replace(trace), "has been modified since"),
        (Path.unlink, "is no longer there"),
    ],
    ids=["unchanged", "overwritten", "replaced by an older file", "gone"],
)
def test_an_older_run_shows_its_saved_result_and_says_what_became_of_its_trace(change, said):
    host_bound().write(Path("older.json"))
    as_the_first_release_saved_it(trace := gpu_bound().write(Path("t.json")), "old", steps=3)
    change(trace)
    (run,) = diag.analyze("old", out="new").runs
    assert (run.bound, run.traced.steps, bool(run.trace)) == ("kernel", 3, not said)
    assert [said in warning for warning in run.warnings] == [True] * bool(said)
    if said:
        assert said in cli("view", "old", "--perfetto", status=2).stderr


def test_damaged_events_are_refused():
    diag.analyze(host_bound(steps=200).write(Path("t.json")), out="run")
    (kept,) = Path("run/runs").glob("*/*")
    kept.write_bytes(kept.read_bytes()[:-2] + b"xx")
    with pytest.raises(diag.DiagError, match="Cannot read"):
        diag.analyze("run", window="all")


def test_the_events_that_this_release_keeps_stay_readable():
    (run,) = diag.analyze(ROOT / "tests/saved/format-2/analyze", window="all").runs
    assert (run.traced.kernel_us, run.kernels[0].name, run.operators[0].name) == (120, "work", "aten::mul")


@pytest.mark.parametrize("as_link", [False, True])
def test_a_folder_that_was_sent_cannot_lead_to_the_readers_files(as_link):
    kept = Path("sent", diag.analyze(host_bound().write(Path("t.json")), out="sent").runs[0].trace)
    Path("notes.txt").write_text("private")
    if as_link:
        kept.unlink()
        kept.symlink_to(Path("notes.txt").absolute())
    else:
        saved = json.loads(Path("sent/results.json").read_text())
        saved["runs"][0]["trace"] = "../notes.txt"
        Path("sent/results.json").write_text(json.dumps(saved))
    run = diag.analyze("sent", out="again").runs[0]
    assert (run.trace, list(Path("again").glob("runs/*/*"))) == (None, [])
    assert "lies outside the run folder" in run.warnings[0]


def test_a_full_copy_for_perfetto_stays_out_of_the_run_folder():
    (copy,) = viewers.write_perfetto(host_bound(host_name="private").write(Path("t.json")))
    (folder,) = (file.parent.resolve() for file in Path("diag-runs").glob("*/results.json"))
    assert (b"private" in gzip.decompress(copy.read_bytes()), copy.is_relative_to(folder)) == (True, False)


def test_other_steps_of_a_run_that_has_lost_its_trace_are_not_ignored_in_silence():
    diag.analyze(host_bound().write(Path("t.json")), out="run")
    shutil.rmtree("run/runs")
    assert "diag ignored --step, --steps" in diag.analyze("run", steps=2).warnings[0]
