"""`diag nsys` with the real nsys, which records NVTX ranges without a GPU."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import diag
from diag.recording.parent.nsys_export import export_for_sharing
from tests.support.running import TINY, cli, cli_json, files_holding, real_trace, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("nsys")]
PROGRAM = """
import sys, time, nvtx
for _ in range(4):
    with nvtx.annotate("frame"):
        time.sleep(0.01)
with nvtx.annotate(sys.argv[-1]):
    print(sys.argv)
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def a_secret(monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2" * 200)


def test_our_ranges_are_captured_exported_and_read_back_with_no_variable():
    write("tiny.py", TINY + "import os\nprint(os.environ['API_TOKEN'])\n")
    (run,) = cli_json("nsys", "tiny.py", "--device", "cpu", "--out", "50%run")["runs"]
    assert (run["traced"]["steps"], run["traced"]["steps_from"]) == (32, "diag's ranges")
    assert run["warnings"][-1].startswith("The capture holds no kernels")
    assert files_holding("50%run", "hunter2") == files_holding("50%run", "PATH=") == []
    (report,) = Path(os.environ["DIAG_CACHE"]).rglob("*.nsys-rep")
    assert (str(report) in " ".join(run["notes"]), report.parent.stat().st_mode & 0o77) == (True, 0)
    assert diag.analyze(report).runs[0].traced.wall_us == run["traced"]["wall_us"]


def test_any_program_is_captured_and_a_failing_one_is_reported():
    program = (sys.executable, write("my program.py", PROGRAM), 7, "hunter2-given")
    words = ("--step", "frame", "--out", "run", "--env-var=KEY=hunter2", "--", *program)
    (run,) = cli_json("nsys", *words, status=3)["runs"]
    assert (run["error"], run["traced"]["steps"]) == ("The program exited with status 7.", 4)
    assert diag.analyze("run", step="frame", window="range").runs[0].traced.steps_from == "'frame' ranges"
    assert diag.analyze("run", window="all").runs[0].traced.steps == 1
    assert files_holding("run", "hunter2") == []


def test_the_copy_of_a_real_capture_gives_the_same_figures():
    original = real_trace("gpt27b_a100_reduce_overhead")
    tool = SimpleNamespace(export=lambda report, export: shutil.copyfile(original, export))
    export_for_sharing(tool, Path("whole.nsys-rep"), Path("copy.sqlite"))
    (before,), (after,) = diag.analyze(original).runs, diag.analyze("copy.sqlite").runs
    assert (after.device, after.step, after.kernels) == (before.device, before.step, before.kernels)


def test_a_range_that_never_fired():
    (run,) = cli_json("nsys", "--range", "absent", "--", sys.executable, write("p.py", PROGRAM), 0, status=3)["runs"]
    assert "the range 'absent' never began" in run["error"]


def test_dry_run_quotes_the_command_and_passes_flags_through(nsys):
    words = shlex.split(cli("nsys", "--dry-run", "--trace=nvtx", "--", "./vit example", "a'b", "$HOME").stdout)
    assert words[-4:] == ["--trace=nvtx", "./vit example", "a'b", "$HOME"]
    assert ("--cuda-graph-trace=node" in words, "--trace=cuda,nvtx" in words) == (True, False)
    assert all(word.partition("=")[0] in nsys.profile_flags for word in words[2:-3])
    assert "has an option --tarce" in cli("nsys", "--dry-run", "--tarce=nvtx", "--", "true", status=2).stderr
    assert not Path("diag-runs").exists()
