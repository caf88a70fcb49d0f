"""The definitions of docs/method.md, on traces small enough to work out by hand."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import diag
from diag.analysis.timeline.intervals import Intervals
from tests.support.handmade import Trace, gpu_bound, host_bound, steady


def parts(trace, **options):
    return {name: us for name, us in trace.run(**options).traced.parts().items() if us}


def one_step(length=100):
    return Trace().step(1, 0, length)


def test_idle_time_is_host_before_the_call_and_launch_after_it():
    assert parts(one_step().kernel(20, 30, 40)) == {"kernel": 40, "launch": 10, "host": 50}


def test_waiting_behind_a_kernel_is_not_launch_latency():
    assert parts(one_step().kernel(0, 5, 60).kernel(10, 65, 35)) == {"kernel": 95, "launch": 5}


def test_kernels_hide_communication_which_hides_copies():
    trace = one_step().kernel(0, 0, 30).kernel(3, 20, 40, "ncclDevKernel_AllReduce", stream=8)
    trace.call("cudaMemcpyAsync", 6, 2).device("Memcpy DtoD", 50, 50, "gpu_memcpy", stream=9)
    assert parts(trace) == {"kernel": 30, "communication": 30, "memory": 40}


def test_a_gap_before_an_operation_with_no_launch_record_is_unknown():
    assert parts(one_step().kernel(0, 0, 10).device("stray", 60, 40, launched=False)) == {"kernel": 50, "unknown": 50}


def test_launch_time_ends_100_us_after_the_call_returned():
    assert parts(one_step().kernel(0, 500, 10)) == {"kernel": 10, "launch": 102, "unknown": 398}


def test_gaps_between_queued_kernels_count_as_kernel_time_for_the_bound():
    trace = one_step(10).kernel(0, 2, 10).kernel(3, 40, 10).kernel(6, 80, 10)
    run = trace.run()
    assert (run.step.launch_us, run.step.queued_us, run.bound) == (60, 58, "kernel")


def test_gaps_inside_one_graph_launch_are_queued():
    run = one_step().call("cudaGraphLaunch", 0, 90).device("a", 10, 10).device("b", 30, 70).run()
    assert (run.step.launch_us, run.step.queued_us) == (20, 10)


def test_the_earliest_of_nested_calls_is_the_launch():
    trace = one_step().call("cudaLaunchKernel", 10, 20).host("cuLaunchKernel", 20, 5, "cuda_driver", correlation=1)
    assert parts(trace.device("work", 40, 60))["launch"] == 30


def test_a_gpu_annotation_is_never_busy_time():
    trace = one_step().kernel(0, 10, 10).device("ProfilerStep#1", 0, 100, "gpu_user_annotation")
    assert parts(trace)["kernel"] == 10


def test_clock_skew_is_reported_and_gives_no_negative_time():
    trace = one_step().kernel(50, 40, 20)
    assert parts(trace) == {"kernel": 20, "host": 80}
    assert any("Clock skew" in note for note in trace.run().notes)


def test_host_time_divides_by_what_the_thread_was_doing():
    trace = one_step().range("enumerate(DataLoader)#x", 0, 30).host("TorchDynamo Cache Lookup", 30, 10)
    trace.host("aten::mm", 50, 30).call("cudaGetDevice", 55, 5).kernel(70, 75, 25)
    classes = {name: us for name, us in trace.run().step.host.classes().items() if us}
    assert classes == {"dataloader": 30, "guards": 10, "python": 10, "dispatch": 15, "cuda_api": 5}


def test_the_thread_view_shows_python_that_hides_behind_kernels():
    step = gpu_bound().run().step
    assert step.host.python_us == 0
    assert (step.host_thread.python_us, step.host_thread.launch_calls_us) == (60, 20)


def test_on_a_cpu_only_computing_operators_are_kernel_time():
    trace = one_step().host("aten::view", 0, 10).host("aten::empty", 10, 10).host("aten::mm", 30, 50)
    assert parts(trace) == {"kernel": 50, "host": 50}


def test_a_step_ends_with_its_last_kernel_and_the_next_starts_there():
    run = Trace().step(1, 0, 10).kernel(1, 5, 95).step(2, 10, 10).kernel(11, 100, 100).run()
    assert (run.traced.wall_us, run.traced.typical_us) == (200, [100, 100])


def test_a_step_that_drains_a_backlog_is_not_typical():
    trace = Trace().device("earlier", 0, 500, launched=False)
    for step in range(4):
        trace.step(step, step * 10, 10).kernel(step * 10 + 1, 500 + step * 100, 100)
    assert trace.run().step.wall_us == 100


def test_steps_are_inferred_from_repetition_and_the_report_says_so():
    trace = Trace()
    for number in range(30):
        trace.kernel(number * 10, number * 10 + 5, 2, name=f"kernel {number % 6}")
    run = trace.run()
    assert run.traced.steps == 5
    assert "steps from repetition" in run.notes[0]
    assert trace.run(steps=3).traced.steps == 3
    assert trace.run(window="all").traced.steps == 1


def test_a_misspelt_range_suggests_the_nearest():
    with pytest.raises(diag.DiagError, match="Did you mean 'forward'"):
        steady().range("forward", 0, 50).run(step="foward")


def test_each_device_gets_a_run(tmp_path):
    trace = one_step().kernel(0, 10, 20).kernel(5, 10, 70, device=1)
    runs = diag.analyze(trace.write(tmp_path / "two.json")).runs
    assert [(run.name, run.step.kernel_us) for run in runs] == [("two GPU 0", 20), ("two GPU 1", 70)]


def test_rollups_and_the_longest_gap():
    run = host_bound(extra=300).range("tokenise", 520, 270).run()
    assert (run.kernels[0].name, run.kernels[0].count, run.kernels[0].kernel_us) == ("work", 10, 20)
    assert (run.operators[0].name, run.operators[0].kernel_us, run.step.launches) == ("aten::mul", 20, 10)
    assert (run.gaps[0].cause, run.gaps[0].doing) == ("python", "tokenise")


def test_stacks_give_modules_and_the_users_lines():
    trace = one_step().host("model.py(12): forward", 0, 90, "python_function")
    trace.host("nn.Module: Linear_0", 5, 80, "python_function").host("torch/nn/f.py(3): f", 6, 70, "python_function")
    run = trace.host("aten::mm", 10, 20).kernel(12, 20, 30).run()
    assert [(row.name, row.kernel_us) for row in run.modules + run.lines] == [("Linear", 30), ("model.py:12", 30)]


times = st.integers(0, 600)
launches = st.tuples(times, st.integers(0, 30), times, st.integers(0, 80), st.integers(0, 3), st.booleans())
host_names = ["aten::mm", "aten::view", "TorchDynamo Cache Lookup", "Torch-Compiled Region: 0/0", "ProfilerStep#1"]


@given(
    st.lists(launches, max_size=10),
    st.lists(st.tuples(st.sampled_from(host_names), times, st.integers(0, 200)), min_size=1, max_size=8),
    st.lists(times, max_size=2),
    st.integers(),
)
def test_parts_are_never_negative_sum_to_the_wall_and_ignore_order(operations, host_events, syncs, seed):
    trace = Trace()
    for called, call_length, start, length, kind, launched in operations:
        name, category = [("a", "kernel"), ("b", "kernel"), ("ncclKernel", "kernel"), ("Memset", "gpu_memset")][kind]
        trace.kernel(called, start, length, name, call_length, category=category, stream=kind, launched=launched)
    for event in host_events:
        trace.host(*event)
    for start in syncs:
        trace.call("cudaStreamSynchronize", start, 40)
    run = trace.run()
    for split in (run.traced, run.step):
        assert min(split.parts().values()) >= 0
        assert sum(split.parts().values()) == pytest.approx(split.wall_us)
    assert sum(run.step.host.classes().values()) == pytest.approx(run.step.host_us)
    assert min(run.step.host_thread.classes().values()) >= 0
    assert all(0 <= p.range_us[0] <= p.step_us <= p.range_us[1] for p in run.predictions)
    random.Random(seed).shuffle(trace.events)
    shuffled = trace.run()
    assert (shuffled.traced, shuffled.step, shuffled.findings) == (run.traced, run.step, run.findings)


spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=8)


@given(spans, spans)
def test_intervals_behave_as_sets_of_instants(first, second):
    def instants(pairs):
        return {instant for start, end in pairs for instant in range(start, end)}

    a, b = (Intervals.of([start for start, _ in pairs], [end for _, end in pairs]) for pairs in (first, second))
    x, y = instants(first), instants(second)
    for found, expected in ((a | b, x | y), (a & b, x & y), (a - b, x - y)):
        assert instants(zip(found.starts, found.ends, strict=True)) == expected
        assert found.total == len(expected)
