"""Finding the real step, its kinds, and what may be compared with what."""

import numpy as np
import pytest

import diag
from diag.diagnose.run import diagnose_run
from diag.evidence import Turn
from diag.trace import names
from tests.support.handmade import Trace, codes, evidence_with, gpu_bound, only
from tests.support.running import cli, real_trace


def launch(trace, at, kernels, length=100, stream=7):
    for n, name in enumerate(kernels):
        trace.host("aten::mul", at + 10 * n, 8).kernel(
            at + 10 * n + 1, at + 5 + length * n, length, name, stream=stream
        )


def starved(name="step {}", length=100):
    trace = Trace()
    for step in range(8):
        trace.range(name.format(step), step * 4000, 1000)
        launch(trace, step * 4000, "abcdefghi", length)
    return trace


@pytest.mark.parametrize("name", ["step {}", "iteration", "train_step", "Batch#{}"])
def test_repeating_ranges_are_found_with_the_time_between_them(name):
    run = starved(name).run()
    assert (run.step.wall_us, run.step.between_ranges_us, run.bound) == (4000, 3000, "host")


def test_window_range_keeps_the_ranges_alone():
    assert starved("work").run(step="work").step.wall_us == 4000
    assert starved("work").run(step="work", window="range").step.wall_us == 1000


def test_a_loader_on_a_side_stream_does_not_hide_the_repetition():
    trace, generator = Trace(), np.random.default_rng(0)
    for step in range(10):
        launch(trace, step * 1000, "abcdefghi")
    for at in generator.integers(0, 9000, 23).tolist():
        trace.call("cudaLaunchKernel", at, 1, thread=2).device("decode_jpeg", at + 3, 5, stream=20)
    run = trace.run()
    assert (run.traced.steps, run.step.wall_us) == (10, pytest.approx(1000, rel=0.02))


def test_optimizer_steps_mark_steps_and_a_closure_is_not_the_optimizer():
    trace = Trace()
    for at in range(0, 5000, 1000):
        trace.range("Optimizer.step#LBFGS.step", at, 1000).host("aten::linear", at + 10, 300)
        trace.host(f"{names.BACKWARD_PREFIX}: MmBackward0", at + 320, 600).host("aten::mm", at + 330, 580)
        trace.host("aten::add_", at + 930, 50)
    run = trace.run()
    assert run.traced.steps_from == "the optimizer's steps"
    assert run.step.phases_us["optimizer"] == 80


def test_prefill_and_decode_are_kinds_even_where_kernels_change():
    trace = Trace()
    for step, at in enumerate([0, *range(20_000, 29_000, 1000)]):
        body = ["gemm", "flash"] * 3 if step == 0 else ["gemv", f"split<{step // 3}>", "cat"] * 2
        trace.host("aten::embedding", at, 5)
        launch(trace, at + 10, body, length=3200 if step == 0 else 5)
        trace.host("aten::argmax", at + 900, 5)
    kinds = [(kind.name, kind.count, kind.bound) for kind in trace.run().step_kinds]
    assert kinds == [("prefill", 1, "kernel"), ("decode", 9, "host")]


def test_an_empty_last_step_is_none():
    assert gpu_bound(steps=1).step(1, 1010, 5).run().step.wall_us == pytest.approx(1007)


def test_one_step_is_never_set_against_a_whole_trace(tmp_path):
    whole = Trace()
    launch(whole, 0, [f"other{n}" for n in range(40)])
    files = starved().write(tmp_path / "a.json"), whole.write(tmp_path / "b.json")
    (comparison,) = diag.compare(*files).comparisons
    assert not comparison.conclusive
    report = cli("compare", *files, "--max-slowdown", "5%", status=3).stdout
    assert "cannot tell whether" in report
    assert "--step" in report


def test_a_fault_that_only_slips_under_its_threshold_has_not_gone(tmp_path):
    before, after = starved(length=200), starved(length=240)
    assert ("host-bound" in codes(before.run()), "host-bound" in codes(after.run())) == (True, False)
    (comparison,) = diag.compare(before.write(tmp_path / "a.json"), after.write(tmp_path / "b.json")).comparisons
    assert comparison.gone_findings == []


def host_bound_steps():
    trace = Trace()
    for step in range(4):
        trace.range(names.STEP, step * 2000, 2000)
        for at in range(step * 2000, step * 2000 + 2000, 100):
            trace.host("aten::mul", at, 60).kernel(at + 20, at + 30, 5)
    return trace.steps()


@pytest.mark.parametrize(("median_us", "wall_us"), [(1800, 1800), (2500, 2000), (50, 195)])
def test_pauses_among_the_untraced_steps_do_not_collapse_the_trace(median_us, wall_us):
    evidence = evidence_with(name="eager", rounds_us=[median_us] * 6, turns=[Turn(steps=4, untraced_us=6000)])
    run = diagnose_run(evidence, host_bound_steps())
    assert (run.step.wall_us, run.counts.launches) == (pytest.approx(wall_us, rel=0.01), 20)
    assert run.step.approximate == (median_us != wall_us)


def test_tables_and_costs_describe_the_untraced_step():
    steps = host_bound_steps()
    run = diagnose_run(evidence_with(name="eager", rounds_us=[800] * 6, turns=[Turn(steps=4, untraced_us=800)]), steps)
    assert (run.step.wall_us, run.step.kernel_us) == (pytest.approx(800, rel=0.01), pytest.approx(100))
    assert run.step.profiler_cost_us == pytest.approx(1200, rel=0.01)
    assert all((finding.cost_us or 0) <= 800 for finding in run.findings)
    assert run.operators[0].host_us < 800


@pytest.mark.parametrize(
    ("name", "steps", "wall_us"),
    [
        ("gap_between_steps", None, 40_000),
        ("loader_on_side_stream", 12, 10_100),
        ("empty_last_step", 1, 1050),
        ("resnet50_workers0_b", 6, 151_500),
        ("resnet50_workers4_b", 6, 121_300),
    ],
)
def test_steps_of_published_and_reported_traces(name, steps, wall_us):
    (run,) = diag.analyze(real_trace(name)).runs
    assert run.step.wall_us == pytest.approx(wall_us, rel=0.005)
    assert steps in (None, run.traced.steps)


def test_a_request_has_one_prefill_and_then_decodes():
    prefill, decode = diag.analyze(real_trace("prefill_then_decode")).runs[0].step_kinds
    assert (prefill.count, prefill.bound, decode.count, decode.bound) == (1, "kernel", 11, "host")
    assert (prefill.wall_us, decode.wall_us) == (pytest.approx(40_000, rel=0.01), pytest.approx(1000, rel=0.05))


def test_compilation_is_start_up_and_gets_no_prediction():
    (run,) = diag.analyze(real_trace("thunder_nvfuser_h200")).runs
    assert (run.traced.is_start_up, codes(run), run.predictions) == (True, ["warmup-in-trace"], [])


def test_colliding_correlation_ids_are_joined_within_each_process():
    runs = diag.analyze(real_trace("merged_ranks")).runs
    assert [(run.bound, run.step.host_us) for run in runs] == [("host", pytest.approx(52.5, abs=1))] * 2


def test_successive_traces_of_each_rank_still_show_the_straggler():
    assert {run.rank for run in diag.analyze(real_trace("ranks_twice")).runs if run.has("straggler-rank")} == {2}


def test_absent_ranks_are_named():
    assert len(diag.analyze(real_trace("ranks_missing")).runs) == 4
    assert "1, 5" in only(diag.analyze(real_trace("nanogpt_ranks")).runs[0], "missing-ranks").message
