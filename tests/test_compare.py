"""`diag compare`, its gates, and the statistics behind a verdict."""

import json
import random
from pathlib import Path

import pytest

import diag
from diag import store
from diag.analysis.comparison import stats
from diag.analysis.comparison.compare import compare_runs
from diag.diagnose.across_runs import add_comparison, new_results
from diag.diagnose.run import diagnose_run
from diag.report.publish import publish
from diag.results import HostSplit, Run, Step, Timing
from tests.support.handmade import Trace, codes, evidence_with, gpu_bound, host_bound, steady
from tests.support.running import TINY, cli, cli_json, write


def compared(a, b):
    return diag.compare(a.write(Path("a.json")), b.write(Path("b.json")))


def causes(results):
    (comparison,) = results.comparisons
    assert sum(cause.delta_us for cause in comparison.causes) == pytest.approx(comparison.delta_us)
    return {cause.name: round(cause.delta_us) for cause in comparison.causes if round(cause.delta_us)}


def timed(name, rounds, **details):
    run = diagnose_run(evidence_with(name="eager", rounds_us=rounds, **details), None)
    publish(new_results("profile", "model.py", [run]), store.new_folder(name, ""))
    return name


def test_where_the_host_limits_both_shorter_kernels_are_no_cause():
    results = compared(host_bound(length=20), host_bound(length=5, extra=250))
    assert causes(results) == {"python": 250}
    assert "shorter kernels save nothing" in results.comparisons[0].summary
    assert "slower-kernel" not in codes(results.runs[1])


def test_where_the_device_limits_the_cause_is_the_kernel():
    results = compared(gpu_bound(), gpu_bound(length=150))
    assert causes(results) == {"kernel": 500}
    assert [(change.name, change.kind) for change in results.comparisons[0].kernels] == [("work", "slower")]
    assert [finding.code for finding in results.comparisons[0].new_findings] == ["slower-kernel"]


def test_kernels_and_findings_that_came_and_went():
    (comparison,) = compared(steady(name="old"), gpu_bound(name="new")).comparisons
    assert {change.name: change.kind for change in comparison.kernels} == {"old": "removed", "new": "added"}
    assert [finding.code for finding in comparison.gone_findings] == ["launch-bound"]


def test_a_kineto_trace_equals_its_nsys_twin(tmp_path):
    results = diag.compare(gpu_bound().write(tmp_path / "a.json"), gpu_bound().write_nsys(tmp_path / "b.sqlite"))
    assert (results.comparisons[0].verdict, results.comparisons[0].delta_us) == ("same", 0)


def test_other_hardware_versions_and_shapes_are_warned_of():
    a = timed("a", [10] * 6, device="A100", environment={"torch": "2.9", "inputs": "[1]"})
    b = timed("b", [10] * 6, device="H100", environment={"torch": "2.13", "inputs": "[8]"})
    warnings = diag.compare(a, f"{b}/results.json").comparisons[0].warnings
    assert [warning.split(":")[0].split()[-1] for warning in warnings] == ["device", "inputs", "torch"]


def test_the_slowdown_gate_trips_on_a_sure_slowdown_and_not_on_noise():
    timed("base", [100, 101, 99] * 4)
    assert (
        "over the limit of 10%"
        in cli("compare", "base", timed("slow", [120, 121, 119] * 4), "--max-slowdown", "10%", status=1).stderr
    )
    noisy = cli("compare", "base", timed("noisy", [80, 120, 170] * 4), "--max-slowdown", "10%", status=3)
    assert ("cannot tell" in noisy.stdout, "could not be judged" in noisy.stderr) == (True, True)
    cli("compare", "base", timed("same", [99, 101, 103] * 4), "--max-slowdown", "10%", status=0)
    assert "percentage" in cli("compare", "base", "slow", "--max-slowdown", "0.1", status=2).stderr


def test_with_one_window_the_gate_uses_the_point_estimate_and_says_so():
    a, b = gpu_bound(steps=1).write(Path("a.json")), gpu_bound(steps=1, length=150).write(Path("b.json"))
    assert "point estimate" in cli("compare", a, b, "--max-slowdown", "10%", status=1).stderr


def test_fail_on_judges_only_the_candidate():
    a, b = steady().write(Path("a.json")), gpu_bound().write(Path("b.json"))
    assert cli_json("compare", a, b, "--fail-on", "launch-bound")["comparisons"]
    assert "has launch-bound" in cli("compare", b, a, "--fail-on", "launch-bound", status=1).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: json.dumps(json.loads(text) | {"schema_version": 99, "runs": 5}), "Upgrade diag"),
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace('"median_us": 10', '"median_us": "ten"'), "is damaged"),
    ],
)
def test_a_newer_or_damaged_results_file_is_refused(change, message):
    file = Path(timed("run", [10] * 6), "results.json")
    file.write_text(change(file.read_text()))
    for attempt in (lambda: diag.analyze("run"), lambda: diag.compare(file, file), lambda: diag.load(file)):
        with pytest.raises(diag.DiagError, match=message):
            attempt()


def test_the_medians_interval_holds_the_truth_95_times_in_100():
    generator = random.Random(0)
    intervals = [stats.median_interval([generator.lognormvariate(0, 1) for _ in range(30)]) for _ in range(1000)]
    assert 930 <= sum(low <= 1 <= high for low, high in intervals) <= 985


@pytest.mark.parametrize(
    ("delta", "interval", "verdict"),
    [(2, (1, 3), "same"), (10, (-1, 20), "same"), (10, (5, 15), "slower"), (-10, (-15, -5), "faster")],
)
def test_verdicts(delta, interval, verdict):
    assert stats.Difference(100, delta, interval).verdict() == verdict


def test_pairing_rounds_cancels_drift():
    baseline = [100 + 5 * turn for turn in range(20)]
    candidate = [time * 1.1 for time in baseline]
    assert stats.paired_difference(baseline, candidate).interval == pytest.approx((14.75, 14.75))
    assert stats.difference_of_medians(baseline, candidate).interval[0] < 0


def test_medians_that_fall_on_two_paces_of_a_machine_are_no_verdict():
    fast, slow = [100.0] * 14, [150.0] * 14
    a, b = (
        diagnose_run(evidence_with(name="eager", rounds_us=rounds), None)
        for rounds in ([*fast, 100, *slow], [time + 1 for time in (*fast, 150, *slow)])
    )
    assert compare_runs(a, b, paired=True).verdict == "same"


@pytest.mark.parametrize(("name", "is_control"), [("eager#2", True), ("compile", False)])
def test_a_control_that_differs_is_put_down_to_chance_and_not_to_a_kernel(name, is_control):
    baseline, candidate = gpu_bound().run(), gpu_bound(length=150).run()
    baseline.name, candidate.name = "eager", name
    baseline.backend, candidate.backend = "eager", name.partition("#")[0]
    results = new_results("profile", "model.py", [baseline, candidate])
    add_comparison(results, baseline, candidate)
    assert ("slower-kernel" in codes(candidate)) != is_control
    assert any("this difference is chance" in warning for warning in results.comparisons[0].warnings) == is_control


def test_fail_on_judges_a_run_that_only_the_candidate_has():
    before, after = gpu_bound().run(), [gpu_bound().run(), steady().run()]
    after[1].name = "new"
    for name, runs in (("a", [before]), ("b", after)):
        publish(new_results("profile", "model.py", runs), store.new_folder(name, ""))
    assert "new has launch-bound" in cli("compare", "a", "b", "--fail-on", "launch-bound", status=1).stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda file: diag.compare(diag.analyze(file), file), "Pass its `folder`"),
        (lambda file: diag.analyze(file, steps="7"), "whole number"),
        (lambda file: diag.load(file), "use diag.analyze"),
        (lambda file: diag.sweep("hf:x", batch_size=8, task="training"), "train"),
    ],
)
def test_the_api_explains_bad_arguments(call, message):
    with pytest.raises(diag.DiagError, match=message):
        call(steady().write(Path("trace.json")))


def test_ranges_whose_names_hold_a_hash_are_no_control():
    trace = Trace().step(3, 0, 300).kernel(1, 5, 290).step(4, 300, 700).kernel(301, 305, 690).write(Path("trace.json"))
    assert "slower-kernel" in codes(diag.analyze(trace, step=["ProfilerStep#3", "ProfilerStep#4"]).runs[1])


@pytest.mark.slow
def test_options_and_the_command_line_are_saved_and_their_differences_warned_of():
    words = ["profile", str(write("tiny.py", TINY)), "--rounds", "1", "--device", "cpu"]
    cli(*words, "--out", "a")
    cli(*words, "--out", "b", "--dtype", "bf16", "--sync", "step", "--seed", "1")
    assert diag.load("a").command_line == ["diag", *words, "--out", "a"]
    warnings = " ".join(diag.compare("a", "b").comparisons[0].warnings)
    for difference in ("dtype: the default against bfloat16", "sync: round against step", "seed: 0 against 1"):
        assert difference in warnings


def timed_run(median_us, kernel_us, guards=None, **host):
    host_us = sum(host.values())
    step = Step(wall_us=kernel_us + host_us, kernel_us=kernel_us, host_us=host_us, host=HostSplit(**host))
    timing = Timing(median_us=median_us, ci_us=(median_us, median_us), rounds_us=[median_us] * 6)
    return Run(name="eager", step=step, timing=timing, guards=guards)


@pytest.mark.parametrize(("python_us", "named"), [(100, set()), (400, {"kernel", "python"})])
def test_equal_steps_name_only_causes_that_cancel_each_other(python_us, named):
    causes = compare_runs(timed_run(1000, 900, python_us=100), timed_run(1001, 600, python_us=python_us)).causes
    assert {cause.name for cause in causes} - {"noise"} == named


def test_the_guards_cause_says_what_they_check():
    guarded = timed_run(1200, 1000, "Thunder's prologue checks 6 tensors", guards_us=200)
    (cause,) = compare_runs(timed_run(1000, 1000), guarded).causes
    assert (cause.name, cause.delta_us, cause.detail) == ("guards", 200, guarded.guards)
