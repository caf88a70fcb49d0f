"""Shapes, FLOPs, rooflines, layers, memory and collectives, and the findings that rest on them."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

import diag
from diag.diagnose.run import diagnose_run
from diag.evidence import DenormalWeight
from diag.gpus import GPUS, published_peaks
from diag.trace import names
from tests.support.handmade import Trace, codes, evidence_with, only
from tests.support.running import MORE_TRACES, cli, real_trace

A100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-40GB", "computeMajor": 8}]}
BF16, FLOAT = "c10::BFloat16", "float"


def shaped(dims, dtype=BF16, values=()):
    return {"Input Dims": dims, "Input type": [dtype] * len(dims), "Concrete Inputs": list(values)}


def steps_of(*calls, header=A100):
    """Each call is an operator, its recorded inputs, its kernel and that kernel's time. The device is never idle."""
    trace, period = Trace(**header), sum(call[3] for call in calls)
    for step in range(4):
        trace.step(step, step * period, period)
        start = step * period + 5
        for n, (operator, args, kernel, length) in enumerate(calls):
            at, args = step * period + 3 * n, args(step) if callable(args) else args
            category = "gpu_memcpy" if kernel.startswith("Memcpy") else "kernel"
            trace.host(operator, at, 2.5, **args).kernel(
                at + 1, start, length, kernel, 1, category=category, bytes=10**7
            )
            start += length
    return trace


def product(dtype=BF16, n=4096, length=500, kernel="gemm"):
    return ("aten::mm", shaped([[4096, 4096], [4096, n]], dtype), kernel, length)


def all_reduce(length, elements=10**7):
    args = {"dtype": "Float", "In msg nelems": elements, "Out msg nelems": elements, "Group size": 2}
    return ("record_param_comms", args, "ncclDevKernel_AllReduce_Sum_f32", length)


def append(grows):
    return ("aten::cat", lambda step: shaped([[[900 + step * grows, 64], [1, 64]], []], "TensorList"), "cat", 200)


def appends_in_one_step(*between):
    sizes = (shaped([[[rows, 64], [1, 64]], []], "TensorList") for rows in range(900, 905))
    return [call for size in sizes for call in (("aten::cat", size, "cat", 200), *between)]


def test_a_product_is_set_against_its_roofline():
    run = steps_of(product(), ("my::op", shaped([[8]]), "mine", 100)).run()
    known, unknown = run.operator_shapes
    assert (known.flops, known.bytes, known.limit) == (2 * 4096**3, 6 * 4096**2, "compute")
    assert known.peak_share == pytest.approx(2 * 4096**3 / 312e12 / 500e-6)
    assert (unknown.flops, unknown.peak_share) == (None, None)
    assert run.roofline.covered_share == pytest.approx(5 / 6)
    assert run.roofline.flops_utilization == pytest.approx(known.peak_share * 5 / 6, rel=0.01)
    assert "run near the device's peak rates" in " ".join(str(diag.Results(runs=[run])).split())


def test_an_unknown_device_gets_no_share_until_its_peaks_are_stated():
    trace = steps_of(product(), header={})
    assert trace.run().operator_shapes[0].peak_share is None
    assert trace.run(peaks="bfloat16=550,bandwidth=1000").operator_shapes[0].peak_share == pytest.approx(0.5, abs=0.01)
    for bad in ("bf=1", "bfloat16=0", "bfloat16=nan", "bfloat16"):
        assert "peak" in cli("analyze", trace.write(Path("t.json")), "--peaks", bad, status=2).stderr


def test_every_simulated_gpu_has_dense_peaks():
    assert all(published_peaks(gpu.name)["float16"] for gpu in GPUS.values())
    assert published_peaks("NVIDIA H100 80GB HBM3")["bfloat16"] == pytest.approx(989.4e12)
    assert published_peaks("NVIDIA A100-SXM4-40GB MIG 1g.5gb") == {}


@pytest.mark.parametrize("dims", ["text", [[1, "x"], None], [[-1, 2], [2, 2]], [[10**30, 2], [2, 2]], [[2]], {}])
def test_malformed_shapes_give_no_figure(dims):
    run = steps_of(("aten::mm", {"Input Dims": dims, "Input type": [FLOAT, FLOAT]}, "gemm", 100)).run()
    assert all(row.flops is None for row in run.operator_shapes)


ADD = ("aten::add", {}, "vectorized_elementwise_kernel<4, add>", 100)


@pytest.mark.parametrize(
    ("code", "faulty", "sound"),
    [
        ("float32-compute", [product(FLOAT)], [product()]),
        ("float32-compute", [("x", {}, "fmha_cutlassF_f32_aligned_64x64", 500)], [("x", {}, "flash_fwd_kernel", 500)]),
        ("float64-compute", [product("double")], [product()]),
        ("misaligned-matmul", [product(n=50257)], [product(n=50304)]),
        ("layout-copies", [product(), ("x", {}, "nchwToNhwcKernel", 100)], [product(), ("x", {}, "nchwToNhwc", 5)]),
        ("growing-copy", [product(), append(grows=1)], [product(), append(grows=0)]),
        ("growing-copy", [product(), *appends_in_one_step()], appends_in_one_step(product())),
        ("unfused-elementwise", [product(), ADD, ADD, ADD], [ADD, product(), ADD, product(), ADD]),
        ("exposed-copy", [product(), ("x", {}, "Memcpy HtoD (Pinned -> Device)", 200)], [product()]),
        ("exposed-communication", [product(), all_reduce(400)], [product(), all_reduce(20)]),
        ("exposed-communication", [product(), ("x", {}, "void vllm::cross_device_reduce_1stage<x>", 400)], [product()]),
        ("slow-collective", [product(), all_reduce(20_000)], [product(), all_reduce(400)]),
    ],
)
def test_each_finding_has_a_cost_and_a_fix_and_is_silent_on_its_twin(code, faulty, sound):
    steps_of(*faulty).run(out="saved")
    (run,) = diag.load("saved").runs
    assert 0 < only(run, code).cost_us <= run.step.wall_us
    assert code not in codes(steps_of(*sound).run())


def test_a_misaligned_dimension_is_named_with_its_padding():
    assert "from 50257 to 50304" in only(steps_of(product(n=50257)).run(), "misaligned-matmul").fix
    assert only(steps_of(product(n=30522)).run(), "misaligned-matmul").fix == "Pad it from 30522 to 30528."


def test_waiting_for_a_late_rank_is_told_from_transfer():
    Path("job").mkdir()
    for rank, work in enumerate((500, 20_100)):
        header = A100 | {"distributedInfo": {"rank": rank, "world_size": 2}}
        steps_of(product(length=work), all_reduce(20_500 - work), header=header).write(Path(f"job/{rank}.json"))
    early, late = diag.analyze("job").runs
    assert (early.collectives[0].waiting_us, early.collectives[0].waits_for) == (pytest.approx(19_600), "rank 1")
    assert early.collectives[0].bus_bytes_per_s == pytest.approx(4e7 / 400e-6)
    assert (late.collectives[0].waiting_us, "slow-collective" in codes(early)) == (0, False)
    assert diag.analyze("job/0.json").runs[0].collectives[0].waiting_us is None


def test_a_layer_includes_its_children():
    trace = Trace().step(0, 0, 1000)
    for name, start, length in (("Net", 0, 900), ("block", 10, 500), ("block.linear", 20, 300)):
        trace.host(names.layer_name(name, "Module"), start, length)
    trace.host("aten::mm", 30, 200, **shaped([[2, 3], [3, 4]], FLOAT)).host("aten::relu", 400, 50)
    rows = [(row.name, row.parent, row.kernel_us, row.flops) for row in trace.run().layers]
    assert rows == [("Net", None, 250, 48), ("block", "Net", 250, 48), ("block.linear", "block", 200, 48)]


@pytest.mark.parametrize("name", ["timesformer_h100_shapes", "bert_mi300_stack", "resnet_mi300_ddp_checkpoint"])
def test_flops_agree_with_the_published_figures(name):
    (run,) = diag.analyze(real_trace(name), window="all").runs
    ours, theirs = Counter(), Counter()
    for row in run.operator_shapes:
        ours[row.name, json.dumps(row.shapes)] += row.flops or 0
    with (MORE_TRACES / "expected-flops.tsv").open() as file:
        for row in (row for row in csv.DictReader(file, delimiter="\t") if row["trace"] == name):
            # The first convolution's input needs no gradient, which the published figure counts all the same.
            is_first = row["operator"].endswith("backward") and "[10, 3, 224, 224]" in row["input_dims"]
            theirs[row["operator"], row["input_dims"]] += (
                int(row["calls"]) * int(row["flops_per_call"]) / (1 + is_first)
            )
    assert {key: ours[key] for key in theirs} == pytest.approx(dict(theirs), rel=0.01)


def test_a_traces_memory_events_give_its_peak():
    assert diag.analyze(real_trace("mlptrain_5080_memory")).runs[0].peak_memory_bytes == 236_354_048


def test_a_librarys_own_all_reduce_is_communication():
    (run,) = diag.analyze(real_trace("vllm_b200_custom_allreduce"), window="all").runs
    assert run.step.communication_us == pytest.approx(2100, rel=0.05)


def test_a_fused_kernel_has_its_operators_and_its_code():
    kernels = {
        kernel.name: kernel for kernel in diag.analyze(real_trace("tinylm_compile_shapes")).runs[0].fused_kernels
    }
    kernel = kernels["triton_poi_fused_gelu_gelu_backward_view_4"]
    assert (kernel.operators, kernel.file.endswith(".py")) == (["gelu", "gelu_backward", "view"], True)


def test_a_product_is_judged_by_its_operands_dtype_and_its_output_counts_once():
    dims, types = [[512, 256], [256, 4096], [], [], [512, 4096]], ["c10::Float8_e4m3fn"] * 2 + [FLOAT, FLOAT, BF16]
    (row,) = steps_of(("aten::_scaled_mm", {"Input Dims": dims, "Input type": types}, "gemm", 9)).run().operator_shapes
    assert (row.dtype, row.bytes) == ("float8", 512 * 256 + 256 * 4096 + 2 * 512 * 4096)


@pytest.mark.parametrize(
    "name", ["nanogpt_repeated_gap", "mlptrain_5080_memory", "timesformer_h100_shapes", "tinylm_compile_shapes"]
)
def test_no_real_product_beats_its_devices_peak(name):
    (run,) = diag.analyze(real_trace(name)).runs
    products = [row for row in run.operator_shapes if row.limit == "compute"]
    peaks = run.roofline.peaks | {"float32": run.roofline.peaks["tf32"]}
    assert 0.3 < max(row.flops_per_s / peaks[row.dtype] for row in products) < 1


def test_kernels_that_a_whole_graph_hides_are_not_called_clean():
    trace = Trace()
    for start in range(0, 4000, 1000):
        trace.range("step", start, 1000).call("cudaGraphLaunch", start, 5).device("", start + 5, 990, "graph")
    results = diag.analyze(trace.write_nsys(Path("graphs.sqlite")))
    (spot,) = (spot for spot in results.runs[0].blind_spots if "float32-compute" in spot.codes)
    assert ("--cuda-graph-trace=node" in spot.reason, "No findings" in str(results)) == (True, False)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("gpt27b_a100_eager_nvtx", "float32-compute"),
        ("hta_v100_ns_nccl", "float32-compute"),
        ("resnet50_workers4_b", "float32-compute"),
        ("resnet_mi300_ddp_checkpoint", "exposed-communication"),
        ("nanogpt_h100_compile_rank6", "exposed-communication"),
    ],
)
def test_real_runs_that_are_limited_by_kernels_or_collectives_lead_with_that(name, code):
    assert codes(diag.analyze(real_trace(name)).runs[0])[0] == code


@pytest.mark.parametrize(("float16_peak", "found"), [(1e9, True), (2e11, False)])
def test_sixteen_bits_are_blamed_only_on_a_cpu_that_is_slow_at_them(float16_peak, found):
    trace = Trace().step(0, 0, 1000).host("aten::mm", 0, 900, **shaped([[64, 64], [64, 64]], "c10::Half"))
    steps = trace.steps()
    evidence = evidence_with(name="x", device="CPU", measured_peaks={"float32": 1e11, "float16": float16_peak})
    assert diagnose_run(evidence, steps).has("emulated-dtype") == found


@pytest.mark.parametrize(("rows", "found"), [(100_000, True), (200, False)])
def test_a_dense_gradient_is_blamed_only_where_few_rows_are_used(rows, found):
    inputs = shaped([[8, 16, 64], [8, 16], []], FLOAT, ["", "", str(rows)])
    run = steps_of(product(), ("aten::embedding_dense_backward", inputs, "fill", 300)).run()
    assert run.has("dense-embedding-gradient") == found


@pytest.mark.parametrize("stated", [None, "float32=0.001,bandwidth=10"])
def test_a_cpu_has_a_share_of_the_peak_only_against_stated_peaks(stated):
    trace = Trace().step(0, 0, 1000).host("aten::mm", 0, 900, **shaped([[64, 64], [64, 64]], FLOAT))
    evidence = evidence_with(device="CPU", measured_peaks={"float32": 1e9, "bandwidth": 1e10}, stated_peaks=stated)
    share = diagnose_run(evidence, trace.steps()).roofline.flops_utilization
    assert share == (pytest.approx(2 * 64**3 / 1e6) if stated else None)


@pytest.mark.parametrize(
    ("shape", "slowdown", "found"), [([32, 64], 9, True), ([32, 64], 1.1, False), ([8, 8], 9, False)]
)
def test_denormal_weights_count_where_they_slow_a_costly_product(shape, slowdown, found):
    trace = Trace().step(0, 0, 1000).host("aten::mm", 0, 900, **shaped([[16, 64], [64, 32]], FLOAT))
    weights = [DenormalWeight(name="fc.weight", shape=shape, share=0.1, slowdown=slowdown)]
    run = diagnose_run(evidence_with(name="x", device="CPU", denormal_weights=weights), trace.steps())
    assert run.has("denormal-weights") == found


def test_a_tf32_convolution_is_not_called_float32_for_its_transposes():
    trace = Trace(**A100)
    for step in range(4):
        at = step * 1000
        shapes = shaped(
            [[8, 64, 56, 56], [64, 64, 3, 3], *[[]] * 7],
            FLOAT,
            ["", "", "", "[1, 1]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1"],
        )
        trace.step(step, at, 1000).host("aten::convolution", at, 10, **shapes)
        trace.kernel(at + 1, at + 5, 600, "nchwToNhwcKernel").kernel(at + 4, at + 605, 390, "xmma_fprop_tf32f32")
    assert "run in TF32 for 990 µs" in only(trace.run(), "float32-compute").message


def test_one_short_tf32_kernel_does_not_make_float32_products_tf32():
    run = steps_of(product(FLOAT, length=950, kernel="gemv"), ("x", {}, "xmma_fprop_tf32f32", 20)).run()
    assert "run in float32 for 950 µs" in only(run, "float32-compute").message


def test_an_odd_number_of_rows_does_not_make_a_product_misaligned():
    linear = ("aten::mm", shaped([[577, 1024], [1024, 4096]]), "nvjet_tst_128x128", 970)
    attention = ("aten::bmm", shaped([[16, 577, 64], [16, 64, 577]]), "cutlass_bf16_align1", 30)
    assert "misaligned-matmul" not in codes(steps_of(linear, attention).run())
