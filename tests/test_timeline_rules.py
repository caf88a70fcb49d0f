"""Each rule that needs only a trace: a case where it fires, with its cost, and cases where it must stay silent."""

import pytest

import diag
from diag.diagnose.run import diagnose_run
from tests.support.handmade import Trace, codes, evidence_with, gpu_bound, host_bound, only, steady

PERIOD = 1000


def repeated(build, steps=4, **header):
    trace = Trace(**header)
    for step in range(steps):
        build(trace.step(step, step * PERIOD, PERIOD), step * PERIOD)
    return trace


def busy(trace, at, **details):
    return trace.host("aten::mm", at, 5).kernel(at + 1, at + 4, PERIOD - 4, **details)


def test_a_healthy_gpu_bound_step_has_no_finding():
    assert (gpu_bound().run().bound, codes(gpu_bound().run())) == ("kernel", [])


def test_short_kernels_are_launch_bound():
    run = steady().run()
    assert (codes(run), run.findings[0].cost_us) == (["launch-bound"], 80)


def test_long_python_is_host_bound():
    run = host_bound().run()
    assert (codes(run), run.findings[0].cost_us) == (["host-bound"], 480)
    assert "Python" in run.findings[0].message


def with_sync(python_after):
    def build(trace, at):
        done = at + 700 - python_after
        trace.kernel(at + 1, at + 4, done - at - 4).host("aten::item", at + 10, done - at - 9)
        trace.call("cudaStreamSynchronize", at + 10, done - at - 9).kernel(at + 702, at + 705, 295)

    return repeated(build).run()


def test_a_sync_costs_the_idle_time_that_it_causes():
    found = only(with_sync(python_after=200), "host-sync")
    assert found.cost_us == pytest.approx(205, abs=5)
    assert (found.per_step, "aten::item" in found.message) == (1, True)


def test_a_sync_in_a_gpu_bound_step_is_not_blamed():
    assert codes(with_sync(python_after=0)) == []


def test_our_own_sync_is_never_reported():
    def build(trace, at):
        trace.kernel(at + 1, at + 4, 600).range("diag.sync", at + 9, 600).call("cudaDeviceSynchronize", at + 10, 595)

    assert "host-sync" not in codes(repeated(build).run())


@pytest.mark.parametrize(
    ("kind", "n_bytes", "fires"), [("Pageable", 1 << 24, True), ("Pinned", 1 << 24, False), ("Pageable", 8, False)]
)
def test_pageable_copies(kind, n_bytes, fires):
    def build(trace, at):
        trace.call("cudaMemcpyAsync", at, 2)
        trace.device(f"Memcpy HtoD ({kind} -> Device)", at + 2, 198, "gpu_memcpy", bytes=n_bytes)
        trace.kernel(at + 5, at + 200, 800)

    assert [f.cost_us for f in repeated(build).run().findings if f.code == "pageable-copy"] == [198] * fires


@pytest.mark.parametrize("frees", [True, False])
def test_allocator_churn_needs_allocations_and_frees(frees):
    def build(trace, at):
        trace.call("cudaMalloc", at, 100).call("cudaFree" if frees else "cudaMalloc", at + 100, 100)
        trace.kernel(at + 200, at + 205, 795)

    assert [(f.code, f.cost_us) for f in repeated(build).run().findings] == [("allocator-churn", 200)] * frees


LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def test_waiting_for_the_loader_is_a_stall_and_not_host_bound():
    run = repeated(lambda trace, at: trace.range(LOADER, at, 700).kernel(at + 700, at + 705, 295)).run()
    assert [(f.code, f.cost_us) for f in run.findings] == [("dataloader-stall", 700)]
    assert "no workers" in run.findings[0].message


def test_loading_that_hides_behind_kernels_is_no_stall():
    assert codes(repeated(lambda trace, at: busy(trace, at).range(LOADER, at + 100, 700)).run()) == []


@pytest.mark.parametrize("lookup_us", [200, 10])
def test_guard_overhead(lookup_us):
    def build(trace, at):
        trace.host("TorchDynamo Cache Lookup", at, lookup_us).kernel(at + lookup_us, at + lookup_us + 5, 750)

    assert [(f.code, f.cost_us) for f in repeated(build).run().findings] == [("guard-overhead", 200)] * (lookup_us > 50)


@pytest.mark.parametrize("nested", [True, False])
def test_a_region_inside_another_is_a_graph_break(nested):
    def build(trace, at):
        busy(trace.host("Torch-Compiled Region: 0/0", at, 200 if nested else 90), at)
        trace.host("Torch-Compiled Region: 1/0", at + 100, 90)

    assert codes(repeated(build).run()) == ["graph-break"] * nested


def test_a_compiled_custom_operator_inside_a_region_is_no_graph_break():
    def build(trace, at):
        busy(trace.host("Torch-Compiled Region: 0/0", at, 200), at)
        trace.host("mine::mm", at + 90, 105).host("Torch-Compiled Region: 1/0", at + 100, 90)

    assert codes(repeated(build).run()) == []


def test_a_range_is_not_charged_with_work_that_was_queued_before_it():
    trace = Trace().range("forward", 0, 10).kernel(1, 5, 900).range("optimizer", 10, 10).kernel(11, 905, 100)
    assert {row.name: row.kernel_us for row in trace.run().ranges} == {"forward": 900, "optimizer": 100}


def replay(trace, at, kernels=20, length=40):
    trace.call("cudaGraphLaunch", at + 10, 5)
    for number in range(kernels):
        trace.device(f"node {number}", at + 20 + number * length, length)
    return trace


def test_a_replays_input_copy_is_no_miss():
    def build(trace, at):
        replay(trace.kernel(at, at + 4, 2, "multi_tensor_apply_kernel"), at, kernels=3, length=300)

    run = repeated(build).run()
    assert (codes(run), run.cuda_graphs.launches, run.cuda_graphs.kernel_share) == ([], 1, 0.75)


def test_kernels_outside_the_graph_make_it_partial():
    def build(trace, at):
        replay(trace, at)
        for number in range(5):
            trace.kernel(at + 830 + number * 30, at + 835 + number * 30, 20, "adam")

    assert "80% of compute kernels" in only(repeated(build).run(), "cudagraph-partial").message


@pytest.mark.parametrize(("until_step", "fires"), [(8, True), (2, False)])
def test_recording_is_a_fault_only_if_it_goes_on(until_step, fires):
    def build(trace, at):
        if at < until_step * PERIOD:
            trace.call("cudaStreamBeginCapture", at, 2).call("cudaStreamEndCapture", at + 5, 2)
        replay(trace, at)

    assert codes(repeated(build, steps=8).run()) == ["cudagraph-rerecord"] * fires


@pytest.mark.parametrize(
    ("operators", "fires"), [(("bmm", "_softmax", "bmm"), True), (("addmm", "_softmax", "addmm"), False)]
)
def test_attention_not_fused(operators, fires):
    def build(trace, at):
        for number, name in enumerate(operators):
            trace.host(f"aten::{name}", at + number * 10, 8).kernel(at + number * 10, at + 5 + number * 330, 330)

    assert [(f.code, f.cost_us) for f in repeated(build).run().findings if f.code == "attention-not-fused"] == [
        ("attention-not-fused", 330)
    ] * fires


@pytest.mark.parametrize(
    ("kernel", "major", "fires"),
    [("ampere_sgemm_128x64", 8, True), ("volta_sgemm_128x64", 7, False), ("cutlass_80_tensorop_s1688gemm", 8, False)],
)
def test_tf32_off(kernel, major, fires):
    run = gpu_bound(name=kernel, deviceProperties=[{"id": 0, "name": "GPU", "computeMajor": major}]).run()
    assert run.has("tf32-off") == fires


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("cuModuleLoadData", "cuda_driver"),
        ("x (dynamo_timed)", "user_annotation"),
        ("Activity Buffer Request", "overhead"),
    ],
)
def test_warm_up_is_named_and_kept_out_of_the_typical_step(name, category):
    trace = repeated(busy).step(-1, -9000, 9000).host(name, -9000, 8000, category)
    run = busy(trace, -1000).run()
    assert (codes(run), run.step.wall_us, run.traced.steps) == (["warmup-in-trace"], PERIOD, 5)


@pytest.mark.parametrize(("rounds", "fires"), [([100, 101, 99, 100] * 3, False), ([60, 100, 150, 90] * 3, True)])
def test_noisy_timing(rounds, fires):
    assert codes(diagnose_run(evidence_with(name="eager", rounds_us=rounds), None)) == ["noisy-timing"] * fires


def test_findings_are_ordered_by_cost():
    def build(trace, at):
        trace.host("TorchDynamo Cache Lookup", at, 100).range(LOADER, at + 100, 300).kernel(at + 400, at + 405, 595)

    assert codes(repeated(build).run()) == ["dataloader-stall", "guard-overhead"]


def test_a_trace_that_cannot_see_the_work_does_not_pass_for_clean(tmp_path):
    results = diag.analyze(repeated(lambda trace, at: None).write(tmp_path / "blind.json"))
    assert results.runs[0].bound == "unknown"
    assert "the trace explains too little to call the step clean" in " ".join(str(results).split())
