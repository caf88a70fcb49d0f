"""What real drivers, profilers and clusters do, on hand-built traces and files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from diag import machine
from diag.analysis.breakdown.operators.formulas import cost_of
from diag.gpus import published_peaks
from diag.recording import launchers
from diag.trace.inputs import Inputs
from tests.support.handmade import Trace, codes, gpu_bound, only

A100 = [{"id": 0, "name": "NVIDIA A100-SXM4-40GB", "computeMajor": 8}]


def graph_steps(kernels_recorded=10, late=0):
    """The GPU is busy for nine tenths of each step, while the host waits in a sync."""
    trace = Trace()
    for at in range(0, 12_000, 2000):
        trace.step(at, at, 2000).host("aten::empty", at, 5).call("cudaGraphLaunch", at + 10, 10)
        for number in range(kernels_recorded):
            trace.device("work", at + late + 20 + 180 * number, 180)
        trace.call("cudaDeviceSynchronize", at + 25, 1800)
    return trace.run()


def test_a_gpu_that_idles_during_a_sync_has_lost_kernels_and_is_not_blamed_on_the_host():
    run = graph_steps(kernels_recorded=1)
    assert "kernels are missing from the trace" in only(run, "incomplete-trace").message
    assert (run.bound, "host-bound" in codes(run), run.predictions) == ("unknown", False, [])
    assert ("incomplete-trace" in codes(graph_steps()), graph_steps().bound) == (False, "kernel")


@pytest.mark.parametrize(("late", "notes"), [(0, 0), (155, 1)])
def test_kernels_that_end_after_their_sync_show_a_late_clock(late, notes):
    assert sum("end 150 µs after the syncs" in note for note in graph_steps(late=late).notes) == notes


@pytest.mark.parametrize(
    ("name", "is_collective"),
    [
        ("triton_poi_fused_all_reduce_0", False),
        ("void dpsk::ep::internode::combine<false, 8>(int4*)", True),
        ("void dpsk::ep::internode::dispatch<true>(int4*)", True),
        ("void vllm::cross_device_reduce_1stage<half, 8>()", True),
    ],
)
def test_collectives_are_told_by_name(name, is_collective):
    assert bool(gpu_bound(name=name).run().step.communication_us) == is_collective


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("void implicit_convolve_sgemm<__half, __half, 128, 5>(int)", []),
        ("volta_fp16_scudnn_fp16_128x64_relu_interior_nn_v1", []),
        ("void magma_sgemmEx_kernel<float, __nv_bfloat16, float, true>(int)", []),
        ("void implicit_convolve_sgemm<float, float, 128, 5>(int)", ["float32-compute"]),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs", ["float32-compute"]),
        ("ampere_sgemm_128x64_nn", ["float32-compute", "tf32-off"]),
    ],
)
def test_precision_is_told_by_name_and_tf32_is_advised_only_where_the_setting_reaches(name, found):
    assert sorted(codes(gpu_bound(name=name, deviceProperties=A100).run())) == found


def test_rocm_does_not_say_whether_a_copy_is_pageable():
    trace = gpu_bound()
    trace.call("hipMemcpyAsync", 205, 2).device("Memcpy HtoD (Host -> Device)", 300, 50, "gpu_memcpy", 9, bytes=10**6)
    assert [spot.codes for spot in trace.run().blind_spots if "ROCm" in spot.reason] == [["pageable-copy"]]


@pytest.mark.parametrize("name", ["NVIDIA A10-4Q", "GRID T4-4Q", "NVIDIA L40S-12C"])
def test_a_slice_of_a_card_does_not_have_its_peaks(name):
    assert (published_peaks(name), bool(published_peaks("NVIDIA A10"))) == ({}, True)


@pytest.mark.parametrize(("others", "device"), [(["A", "A"], "A"), (["A", "B"], None)])
def test_a_device_that_the_header_omits_is_known_only_among_its_like(others, device):
    listed = [{"id": number, "name": name} for number, name in enumerate(others, 1)]
    assert gpu_bound(deviceProperties=listed).steps().view.device.name == device


def flops(name, *shapes, values=(), dtypes=None):
    dtypes = dtypes or tuple("bfloat16" if shape else None for shape in shapes)
    cost = cost_of(f"aten::{name}", Inputs(shapes, dtypes, values))
    return cost and cost.flops


def test_the_flops_of_grouped_packed_and_vector_products():
    assert (
        flops("_grouped_mm", (64, 32), (8, 32, 16), (8,))
        == flops("_grouped_mm", (64, 32), (32, 16))
        == 2 * 64 * 32 * 16
    )
    assert flops("_scaled_grouped_mm", (8, 4, 32), (8, 32, 16)) == 2 * 8 * 4 * 32 * 16
    assert flops("_scaled_mm_v2", (4, 32), (32, 16)) == flops("_weight_int8pack_mm", (4, 32), (16, 32), (16,)) == 4096
    assert flops("_weight_int4pack_mm", (4, 256), (2, 2, 32, 4), (), (8, 16, 2)) == 2 * 4 * 256 * 16
    assert (flops("mv", (16, 32), (32,)), flops("addmv", (16,), (16, 32), (32,))) == (1024, 1040)


def test_the_flops_of_attention_that_is_called_directly():
    heads_first, tokens_first, full = [(2, 4, 128, 64)] * 3, [(2, 128, 4, 64)] * 3, 4 * 2 * 4 * 128 * 128 * 64
    assert flops("_flash_attention_forward", *tokens_first, values=("128", "0.", "True", "False")) == full / 2
    assert flops("_efficient_attention_forward", *tokens_first, values=("0.", "0", "True")) == full
    assert flops("_efficient_attention_forward", *tokens_first, values=("0.", "1", "False")) == full / 2
    assert flops("_cudnn_attention_forward", *heads_first, values=("True", "0.", "False")) == full
    assert flops("_efficient_attention_forward", *tokens_first, (9,), dtypes=("bfloat16",) * 3 + ("int32",)) is None


@pytest.mark.parametrize(("strides", "counted"), [([[64, 1], [8, 1]], 2 * 64 * 64 * 8), ([[], [8, 1]], None)])
def test_a_sparse_product_is_not_counted_as_dense(strides, counted):
    shapes, trace = {"Input Dims": [[64, 64], [64, 8]], "Input Strides": strides, "Input type": ["float"] * 2}, Trace()
    for at in (0, 100, 200):
        trace.step(at, at, 100).host("aten::mm", at, 90, **shapes)
    assert trace.run().operator_shapes[0].flops == counted


@pytest.mark.parametrize(
    "variables", [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"), ("RANK", "WORLD_SIZE")]
)
def test_each_launcher_gives_the_rank(variables, monkeypatch):
    for name, value in zip(variables, "24", strict=True):
        monkeypatch.setenv(name, value)
    assert launchers.rank_and_world() == (2, 4)


@pytest.mark.skipif(len(machine.allowed_cores()) < 2, reason="it needs two cores")
@pytest.mark.parametrize(("launcher_has", "usable"), [(1, 0.5), (2, 1)], ids=["shared", "bound"])
def test_ranks_that_share_a_cpuset_share_its_cores(launcher_has, usable, monkeypatch):
    cores = sorted(machine.allowed_cores())
    rank = "from diag.recording.launchers import usable_cores; print(usable_cores())"
    launch = f"env RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 taskset -c {cores[0]} {sys.executable} -c '{rank}'; true"
    bind = lambda: os.sched_setaffinity(0, cores[:launcher_has])  # noqa: E731
    assert float(subprocess.check_output(["sh", "-c", launch], preexec_fn=bind)) == usable


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job/task", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_cgroups_limit_on_memory_counts_from_any_level(membership, folder, files, monkeypatch):
    Path(folder, "task").mkdir(parents=True)
    for name, text in zip((*files[:2], "memory.stat"), ("9000", "5000", f"{files[2]} 1000"), strict=True):
        Path(folder, name).write_text(text)
    Path("membership").write_text(membership)
    monkeypatch.setattr(machine, "_CGROUPS", Path()), monkeypatch.setattr(machine, "_MEMBERSHIP", Path("membership"))
    assert (machine.total_memory(), machine.available_memory()) == (9000, 5000)
