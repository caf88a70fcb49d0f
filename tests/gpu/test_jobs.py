"""`diag run` on servers and long jobs that use CUDA."""

import pytest

import diag
from tests.gpu.helpers import needs_real_kernels
from tests.support.handmade import codes
from tests.support.running import cli, write

pytestmark = pytest.mark.gpu
MODEL = """
import os, threading, time, torch
model, x = torch.nn.Linear(512, 512).cuda().requires_grad_(False), torch.randn(64, 512, device="cuda")
"""


def test_requests_on_new_threads_have_their_kernels_and_no_idle_time(out):
    code = """
def handle():
    model(x).sum().item()
for _ in range(60):
    (thread := threading.Thread(target=handle)).start()
    thread.join()
    time.sleep(0.03)
"""
    assert "a server's threads may call CUDA" in cli("run", "--out", out, write("serve.py", MODEL + code)).stderr
    (run,) = diag.load(out).runs
    assert (run.requests.count, run.traced.steps, run.counts.syncs) == (60, 5, 1)
    assert run.step.kernel_us > 0 and run.time_us() < 20_000


def test_cupti_stays_where_another_thread_may_call_cuda(out):
    code = "threading.Thread(target=lambda: time.sleep(600), daemon=True).start()\nfor _ in range(40): model(x)"
    assert "another thread may call CUDA" in cli("run", "--out", out, write("s.py", MODEL + code)).stderr


def test_after_cupti_is_detached_later_traces_and_the_scripts_own_have_kernels(out):
    code = f"""
for number in range(120):
    if number == 50:
        open("{out}/runs/script/control/trace", "w").close()
        time.sleep(1)
    model(x)
for _ in range(3):
    with torch.profiler.profile() as own:
        [model(x) for _ in range(20)], torch.cuda.synchronize()  # some releases of CUPTI lose the first few
    print(any(event.device_type.name == "CUDA" for event in own.events()), os.popen("echo $TEARDOWN_CUPTI").read())
"""
    done = cli("run", "--out", out, write("s.py", MODEL + code))
    assert done.stdout.split()[:3] == ["True"] * 3 and "CUPTI" not in done.stderr
    (later,) = diag.load(out).runs[0].whole_run.later_traces
    assert diag.analyze(out / later.trace).runs[0].step.kernel_us > 0


@needs_real_kernels
@pytest.mark.alone
def test_waiting_for_the_gpu_now_and_then_is_no_stall_but_a_checkpoint_is(out):
    code = """
x = torch.randn(2**17, 512, device="cuda")
for number in range(1, 3001):
    y = model(x)
    if number % 100 == 0:
        y.sum().item()
    if number % 500 == 0:
        time.sleep(0.4)
"""
    cli("run", "--out", out, write("s.py", MODEL + code))
    (run,) = diag.load(out).runs
    assert [(pause.cause, pause.count) for pause in run.whole_run.pauses] == [("sleep", 5)]
    assert "slowdown" not in codes(run)
