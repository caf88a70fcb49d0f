"""The simulated GPU itself, with plain torch on top."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from diag.gpus import GPUS
from diag.recording.simulator.environment import simulator_environment

pytestmark = [pytest.mark.simulator, pytest.mark.probes]


# The pause lets autograd's thread go idle. If Python ends while it wants the GIL, the process aborts.
def answer_of(code, gpus="a100", **environment):
    opening = "import json, time, torch\ntorch.set_default_device('cuda')"
    program = f"{opening}\n{textwrap.dedent(code)}\nprint(json.dumps(answer))\ntime.sleep(0.5)"
    environment = os.environ | simulator_environment(gpus) | environment
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", GPUS)
def test_each_model_runs_torchs_kernels_and_its_libraries(name):
    code = """
        x = torch.randn(2, 4, 64, 64, dtype=torch.half, requires_grad=True)
        layers = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Linear(64, 64)).half()
        torch.nn.functional.scaled_dot_product_attention(layers(x), x, x, is_causal=True).sum().backward()
        gpu = torch.cuda.get_device_properties(0)
        answer = [gpu.major, gpu.minor, gpu.total_memory, torch.arange(5000).flip(0).sort()[0].cumsum(0)[-1].item()]
    """
    assert answer_of(code, name) == [*GPUS[name].capability, GPUS[name].memory_bytes, sum(range(5000))]


def test_small_tensors_hold_what_a_cpu_computes():
    code = """
        def work(device):
            a = torch.arange(10, device=device)
            a += 3
            mask = a % 4 > 1
            b = a.clone().index_put_((a[:2],), a[:2], accumulate=True)
            scalar = torch.ones((), device=device).mul_(3).sqrt().round(decimals=2)
            found = [a[mask], mask.long().cumsum(0), (a // 3).unique(), torch.isin(a, a[:2])]
            return [tensor.tolist() for tensor in (*found, a.repeat_interleave(a % 2), b, scalar)]
        answer = [work("cuda"), work("cpu")]
    """
    simulated, real = answer_of(code)
    assert simulated == real


def test_checks_of_values_that_nobody_computed_pass_whatever_memory_held():
    code = """
        torch.full((512, 512), float("nan"), device="cpu")[:64].cuda()
        x = torch.randn(512, 512)
        torch.distributions.Normal(x[0], x[1].exp()).sample()
        loss = torch.nn.functional.cross_entropy(x, torch.zeros(512, dtype=torch.long))
        answer = [x.isfinite().all().item(), x.isnan().any().item(), loss.item(), x.argmax().item()]
    """
    assert answer_of(code) == [True, False, 0, 0]


def test_recurrent_layers_and_transforms_run():
    code = """
        from torch.nn import GRU, LSTM
        layers = LSTM(8, 16, 2, bidirectional=True, dropout=0.1), LSTM(8, 16, proj_size=4), GRU(8, 16)
        outputs = [layer(torch.randn(5, 2, 8))[0] for layer in layers]
        sum(output.sum() for output in outputs).backward()
        answer = [output.shape[-1] for output in (*outputs, torch.fft.rfft(torch.randn(4, 64)).abs())]
    """
    assert answer_of(code) == [32, 4, 16, 33]


def test_streams_and_devices_have_timelines_of_their_own():
    code = """
        x, side, joined = torch.empty(999), torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            x.add_(1)
        joined.wait_stream(side)
        answer = [stream.query() for stream in (side, joined, *map(torch.cuda.default_stream, (0, 1)))]
    """
    assert answer_of(code, "2xa100", DIAG_SIMULATOR_KERNEL_NS=str(60 * 10**9)) == [False, False, True, True]


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_memory_runs_out_where_the_models_does(allocator):
    code = """
        held = []
        try:
            while True:
                held.append(torch.zeros(10**9, dtype=torch.uint8))
        except torch.OutOfMemoryError:
            answer = len(held)
    """
    assert answer_of(code, "t4", PYTORCH_CUDA_ALLOC_CONF=allocator) == 15
