"""--max-slowdown is about the whole job, and passes only where the whole interval is under the limit."""

import random
from pathlib import Path

import pytest

import diag
from diag.diagnose.across_runs import add_comparison, new_results
from diag.diagnose.run import diagnose_run
from diag.gates import Gates, exit_status, judge
from tests.support.handmade import Trace, evidence_with, gpu_bound

GPU = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100"}]}


def status(results):
    return exit_status(results, judge(results, Gates(max_slowdown=0.1)))


def trace(name, lengths=(1000,) * 20, kernels_from=0, launches=True, **header):
    made, start = Trace(**GPU, **header), 0
    for step, length in enumerate(lengths):
        made.step(step, start, length).host("aten::mm", start, 20)
        if launches:
            made.call("cudaLaunchKernel", start + 2, 4)
        if launches and step >= kernels_from:
            made.device("gemm", start + 10, 500)
        start += length
    Path(name).parent.mkdir(exist_ok=True)
    return made.write(Path(name))


def with_stalls(*steps):
    return [11_000 if step in steps else 1000 for step in range(20)]


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        ({}, 0),
        ({"lengths": with_stalls(4, 10, 16)}, 1),
        ({"lengths": with_stalls(7)}, 3),  # one stall does not say how often they come
        ({"lengths": with_stalls(0)}, 0),  # the profiler starts in the first step
        ({"launches": False}, 3),
        ({"kernels_from": 99}, 3),
        ({"kernels_from": 10}, 3),
    ],
)
def test_against_a_steady_trace(candidate, expected):
    assert status(diag.compare(trace("a.json"), trace("b.json", **candidate))) == expected


def test_the_report_says_what_the_long_steps_add():
    results = diag.compare(trace("a.json"), trace("b.json", with_stalls(4, 10, 16)))
    assert "takes 2.50 times as long" in results.comparisons[0].warnings[0]


@pytest.mark.parametrize(("ranks", "expected"), [(3, 0), (2, 3), (1, 3)])
def test_a_job_that_lost_a_rank_cannot_be_judged(ranks, expected):
    for folder, count in (("a", 3), ("b", ranks)):
        for rank in range(count):
            trace(f"{folder}/rank{rank}.json", distributedInfo={"rank": rank, "world_size": 3})
    assert status(diag.compare("a", "b")) == expected


@pytest.mark.parametrize(
    ("spread", "slower", "expected"), [(0.02, 1.5, 1), (0.02, 1.0, 0), (0.9, 1.5, 3), (0.9, 1.0, 3)]
)
def test_a_noisy_run_neither_passes_nor_trips(spread, slower, expected):
    rounds = [100 * (1 + random.Random(n).uniform(-spread, spread)) for n in range(6)]
    runs = [
        diagnose_run(evidence_with(name, rounds_us=[us * by for us in rounds]), None)
        for name, by in (("a", 1), ("b", slower))
    ]
    results = new_results("compare", "", runs)
    add_comparison(results, *runs, same_command=False)
    assert status(results) == expected


def test_steps_that_differ_in_a_fixed_pattern_are_no_noise():
    pattern = [1000, 1000, 1000, 1000, 5000] * 8
    assert status(diag.compare(trace("a.json", pattern), trace("b.json", pattern))) == 0
    assert status(diag.compare("a.json", trace("c.json", [int(1.2 * us) for us in pattern]))) == 1


def test_recompiles_after_a_steady_step_are_the_jobs_own():
    made, start = Trace(**GPU), 0
    for step in range(20):
        length = 9000 if step % 5 == 3 else 1000
        made.step(step, start, length).host("aten::mm", start, 20).kernel(start + 2, start + 10, 500, "gemm")
        if length > 1000:
            made.range("compile (dynamo_timed)", start + 600, 8000)
        start += length
    assert status(diag.compare(trace("a.json"), made.write(Path("b.json")))) == 1


@pytest.mark.parametrize(("train_us", "eval_us", "evaluations", "expected"), [(1300, 100, 30, 1), (1000, 100, 4, 0)])
def test_each_kind_of_step_is_judged(train_us, eval_us, evaluations, expected):
    def run(name, train_us, eval_us, evaluations):
        kinds = ["train"] * 30 + ["eval"] * evaluations
        rounds = [train_us if kind == "train" else eval_us for kind in kinds]
        counts = {"train": 30, "eval": evaluations}
        evidence = evidence_with(
            name,
            device="GPU",
            rounds_us=rounds,
            round_kinds=kinds,
            kind_counts=counts,
            traced_kinds=["train", "eval"] * 3,
        )
        return diagnose_run(evidence, gpu_bound().steps())

    runs = [run("a", 1000, 100, 4), run("b", train_us, eval_us, evaluations)]
    results = new_results("compare", "", runs)
    add_comparison(results, *runs, same_command=False)
    assert status(results) == expected
