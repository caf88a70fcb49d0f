"""Runs of samples/train_lm.py on a real H100, and the same runs simulated. See docs/development.md."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import diag
from tests.support.handmade import codes, only

RUNS = Path(__file__).with_name("h100")
each_variant = pytest.mark.parametrize("variant", ["float32", "autocast", "padded"])


@cache
def diagnosed(variant, gpu="real"):
    with TemporaryDirectory() as folder:
        (run,) = diag.analyze(RUNS / variant / gpu, out=Path(folder, "again")).runs
    return run


@each_variant
def test_the_parts_add_up_to_the_timed_step_and_no_kernel_is_lost(variant):
    run = diagnosed(variant)
    assert (run.device, run.simulated, run.warnings) == ("NVIDIA H100 80GB HBM3", False, [])
    assert sum(run.step.parts().values()) == pytest.approx(run.timing.median_us, rel=0.01)
    assert "incomplete-trace" not in codes(run)


@pytest.mark.parametrize(
    ("before", "code", "after"),
    [("float32", "float32-compute", "autocast"), ("autocast", "misaligned-matmul", "padded")],
)
def test_the_first_finding_is_at_the_forward_line_and_its_fix_removes_it(before, code, after):
    first = diagnosed(before).findings[0]
    assert (first.code, first.line, first.prediction.is_worthwhile()) == (code, 26, True)
    assert code not in codes(diagnosed(after))
    assert diagnosed(after).time_us() < 0.6 * diagnosed(before).time_us()


def test_the_range_for_autocast_holds_the_measured_step():
    low_us, high_us = only(diagnosed("float32"), "float32-compute").prediction.range_us
    assert low_us < diagnosed("autocast").time_us() < high_us


def test_all_three_products_of_the_odd_vocabulary_count():
    run = diagnosed("autocast")
    slow = [kernel for kernel in run.kernels if "align1" in kernel.name]
    assert len(slow) == 3
    assert f"{sum(kernel.kernel_us for kernel in slow) / 1e3:.2f} ms" in only(run, "misaligned-matmul").message


@each_variant
def test_the_simulated_gpu_has_the_real_ones_memory_and_syncs_and_nearly_its_launches(variant):
    real, simulated = diagnosed(variant), diagnosed(variant, "simulated")
    assert simulated.simulated
    assert (simulated.peak_memory_bytes, simulated.counts.syncs) == (real.peak_memory_bytes, real.counts.syncs)
    assert only(simulated, "host-sync").line == only(real, "host-sync").line == 30
    assert 0.9 * real.counts.launches < simulated.counts.launches <= real.counts.launches
