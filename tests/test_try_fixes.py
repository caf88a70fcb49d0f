"""--try-fixes. How much each fix gains is measured by `make bench`."""

from pathlib import Path

import pytest

import diag
from diag.experiments.choice_of_fixes import fixes_for, lines_to_paste
from diag.experiments.trials import _judge
from diag.recording.fixes import FIXES
from diag.results import Comparison, Finding, Outputs, Prediction, Run, Timing, Trial
from tests.support.running import TINY, cli, write

# The compiled graph leaves out the sleep, so the gain is far beyond any noise.
BYPASSED = """
import time, torch
class Net(torch.nn.Module):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(0.01)
        return x * 2
    def generate(self, x):
        return self(x)
model = torch.compile(Net(), backend="eager")
inputs = torch.ones(4)
def step(model, x):
    return model.generate(x)
"""


@pytest.mark.slow
def test_a_gain_is_verified_and_the_pasted_lines_reproduce_it():
    file = write("model.py", BYPASSED)
    results = diag.profile(file, try_fixes=True, rounds=6, out="run")
    assert file.read_text() == BYPASSED
    assert results.trials == diag.analyze("run").trials
    (trial,) = results.trials
    assert (trial.change, trial.finding_gone, trial.outputs_match) == ("compile-forward", True, True)
    pasted = diag.profile(write("pasted.py", BYPASSED + results.recommendation.code), rounds=2).runs[0]
    assert "not-compiled" not in [finding.code for finding in pasted.findings]
    assert not any(row.name.endswith(":6") for row in pasted.lines), "the sleep no longer runs"


@pytest.mark.slow
def test_a_healthy_model_gets_no_recommendation():
    results = diag.profile(write("tiny.py", TINY), try_fixes=True, rounds=2, device="cpu")
    assert (results.trials, results.recommendation) == ([], None)
    assert "diag had no fix to try" in str(results)


@pytest.mark.slow
def test_the_budget_bounds_the_trials():
    results = diag.profile(write("model.py", BYPASSED), try_fixes=True, budget=0, rounds=2, out="run")
    assert [(trial.verdict, trial.error) for trial in results.trials] == [("not tried", "The time budget ran out.")]
    assert not Path("run/trials").exists()


@pytest.mark.parametrize(
    ("verdict", "after_us", "outputs", "recommended"),
    [
        ("faster", 50, "match", True),
        ("faster", 50, "mismatch", False),
        ("faster", 50, "not comparable", False),
        ("faster", 96, "match", False),
        ("same", 80, "match", False),
    ],
)
def test_only_a_clear_gain_with_matching_outputs_is_recommended(verdict, after_us, outputs, recommended):
    times = {"baseline_us": 100, "candidate_us": after_us, "delta_us": after_us - 100, "speedup": 100 / after_us}
    trial, tried = Trial(change="tf32", run="eager"), Run(name="tf32", outputs=Outputs(status=outputs))
    _judge(trial, ("tf32",), Run(name="eager"), tried, Comparison(baseline="", candidate="", verdict=verdict, **times))
    assert trial.recommended == recommended


@pytest.mark.parametrize(
    ("code", "on_gpu", "fixes"),
    [
        ("launch-bound", True, ["cuda-graphs"]),
        ("host-bound", False, []),
        ("cudagraph-pending-backward", True, ["no-grad", "mark-step"]),
        ("tf32-off", True, ["tf32"]),
        ("attention-not-fused", True, []),
    ],
)
def test_fixes_follow_from_findings(code, on_gpu, fixes):
    assert (
        fixes_for(
            Run(name="run", on_gpu=on_gpu, accelerator="cuda" if on_gpu else None, findings=[Finding(code=code)]),
            "compile",
        )
        == fixes
    )


def test_fixes_that_trade_precision_say_so():
    assert "mantissa" in FIXES["tf32"].caveat
    assert lines_to_paste("compile", ["tf32", "cuda-graphs"]).splitlines()[-2:] == [
        'torch.set_float32_matmul_precision("high")',
        "model.forward = torch.compile(model.forward, mode='reduce-overhead')",
    ]


def test_nothing_advises_skipping_dynamos_guards():
    run = Run(name="run", findings=[Finding(code="guard-overhead", cause="dynamo-guards")])
    assert fixes_for(run, "compile") == []
    assert "skip_guard" not in cli("explain", "guard-overhead").stdout


@pytest.mark.parametrize(("fixes", "predicted_us"), [(("autocast",), 60), (("autocast", "tf32"), None)])
def test_a_fix_that_shortens_the_kernels_is_predicted_below_their_floor_but_two_are_not_added_up(fixes, predicted_us):
    predictions = [Prediction(change=fix, step_us=60, range_us=(50, 70), gain_us=40, advice="") for fix in fixes]
    timing = Timing(median_us=100, ci_us=(99, 101))
    run = Run(name="eager", on_gpu=True, timing=timing, floor_us=98, predictions=predictions)
    times = {"baseline_us": 100, "candidate_us": 55, "delta_us": -45, "speedup": 100 / 55}
    trial = Trial(change="autocast", run="eager")
    _judge(trial, fixes, run, Run(name="x"), Comparison(baseline="", candidate="", verdict="faster", **times))
    assert trial.predicted_us == pytest.approx(predicted_us)
