"""`diag run` on servers, launchers, long jobs and hangs, as a user runs them."""

import http.client
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import diag
from tests.support.handmade import codes, only
from tests.support.running import DIAG, TORCHRUN, cli, files_holding, marked_line, wait_until, write

pytestmark = pytest.mark.slow
MODEL = """
import sys, time, torch
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Linear(32, 1))
"""
TRAINING = MODEL + "optimizer = torch.optim.SGD(model.parameters(), 0.001)\n"
TRAINING += "def train():\n    model(torch.ones(4, 16)).sum().backward()\n    optimizer.step()\n"


@contextmanager
def running(*command, **options):
    """Its output goes to job.log. Ctrl-C ends it."""
    with open("job.log", "w") as log:
        job = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, preexec_fn=_as_a_job, **options)
    try:
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGINT)
        job.wait(90)


def _as_a_job():
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_for_words(text):
    wait_until(lambda: text in Path("job.log").read_text(), 90)


def test_uvicorn_is_reported_on_while_it_serves_and_its_idle_time_is_no_overhead():
    code = """
import fastapi
app = fastapi.FastAPI()
@app.get("/health")
def health():
    return "well"
@app.get("/")
def predict():
    with torch.no_grad():
        answer = model(torch.ones(16)).item()
    time.sleep(0.005)  # <- the fault
    return answer
"""
    script = write("app.py", MODEL + code)
    with socket.create_server(("127.0.0.1", 0)) as port:
        uvicorn = (sys.executable, "-m", "uvicorn", "app:app", "--fd", port.fileno())
        with running(*DIAG, "run", "--out", "run", "--", *uvicorn, pass_fds=[port.fileno()]) as job:
            for path in ["/", "/health"] * 50:
                connection = http.client.HTTPConnection(*port.getsockname())
                connection.request("GET", path)
                assert connection.getresponse().status == 200
                connection.close()
                time.sleep(0.02)
            wait_for_words("The report is ready, and the job goes on: run/report.html")
            assert job.poll() is None and diag.load("run").runs[0].traced.steps == 5
    (run,) = diag.load("run").runs
    assert (run.requests.count, run.requests.marked_by) == (50, "one call of predict()")
    assert 5000 < run.requests.median_us < 20_000 and run.time_us() < 20_000, "requests come 40 ms apart"
    assert run.requests.utilisation < 0.5
    assert only(run, "slow-line").line == marked_line(script)


def test_a_server_that_warms_up_for_long_has_prefill_and_decode():
    code = """
        import concurrent.futures, time, torch
        model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50)).eval()
        @torch.no_grad()
        def generate():
            tokens = torch.randint(50, (1, 2000))
            for _ in range(4):
                tokens = model(tokens)[:, -1:].argmax(-1)
        for _ in range(30):
            generate()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for _ in range(40):
                pool.submit(generate).result()
                time.sleep(0.03)
    """
    cli("run", "--out", "run", write("serve.py", code))
    (run,) = diag.load("run").runs
    assert {kind.name for kind in run.step_kinds} == {"prefill", "decode"}
    assert all(kind.wall_us < 25_000 for kind in run.step_kinds), "no step holds the wait for a request"
    assert 0 < run.requests.first_token_us < run.requests.median_us
    assert run.requests.count == 40


def test_a_named_coroutine_whose_model_runs_on_another_thread():
    code = """
import asyncio
def infer():
    time.sleep(0.004)  # <- the fault
    return model(torch.ones(16))
async def handle():
    await asyncio.sleep(0.02)
    return await asyncio.to_thread(infer)
async def main():
    for _ in range(30):
        await asyncio.gather(handle(), handle())
asyncio.run(main())
"""
    script = write("serve.py", MODEL + code)
    cli("run", "--step", "handle", "--out", "run", script)
    (run,) = diag.load("run").runs
    assert (run.requests.count, run.requests.most_at_once) == (59, 2), "one is made before diag finds the coroutine"
    assert run.requests.median_us > 24_000 and run.requests.utilisation < 0.7
    assert marked_line(script) in [finding.line for finding in run.findings]


SERVERS = {
    "under torch's spawn": """
import queue, threading
def engine(rank):
    requests = queue.Queue()
    threading.Thread(target=lambda: [(time.sleep(0.03), requests.put(n)) for n in range(60)]).start()
    for _ in range(60):
        requests.get()
        model(torch.ones(16))
    threading.Timer(0.1, requests.put, [None]).start()
    requests.get()
if __name__ == "__main__":
    torch.multiprocessing.spawn(engine)
""",
    "with a shared decorator and a closure over args": """
import concurrent.futures, functools
def logged(function, args="of the script"):
    @functools.wraps(function)
    def wrapper():
        return args, function()
    return wrapper
first, handle, last = logged(lambda: 1), logged(lambda: model(torch.ones(16))), logged(lambda: 2)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    for _ in range(60):
        pool.submit(first), pool.submit(handle), pool.submit(last), time.sleep(0.03)
""",
    "that waits on an event, with a timeout": """
import threading
arrived, pending = threading.Event(), []
def client():
    for number in range(61):
        time.sleep(0.03), pending.append(number), arrived.set()
        while pending:
            time.sleep(0.001)
threading.Thread(target=client).start()
while True:
    if arrived.wait(timeout=0.005):
        arrived.clear()
        if pending.pop() == 60:
            break
        model(torch.ones(16))
""",
    "whose worker is replaced": """
import queue, threading
requests = queue.Queue()
def worker():
    while requests.get():
        model(torch.ones(16))
for count in (12, 48):
    (thread := threading.Thread(target=worker)).start()
    for more in [True] * count + [False]:
        time.sleep(0.03), requests.put(more)
    thread.join()
""",
}


@pytest.mark.parametrize("code", SERVERS.values(), ids=SERVERS)
def test_a_servers_wait_is_in_no_step(code):
    cli("run", "--out", "run", write("serve.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests.count, run.requests.most_at_once, run.traced.steps >= 5) == (60, 1, True)
    assert run.time_us() < 10_000 and run.requests.utilisation < 0.3


def test_a_pool_that_runs_a_new_generator_for_each_request_has_tasks_and_no_idle_steps():
    code = """
def stream():
    def tokens():
        for _ in range(3):
            yield model(torch.ones(16))
    return tokens()
import anyio
async def main():
    for _ in range(30):
        chunks = stream()
        for _ in range(3):
            await anyio.to_thread.run_sync(next, chunks)
        await anyio.sleep(0.03)
anyio.run(main)
"""
    cli("run", "--out", "run", write("serve.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests.unit, run.requests.count, run.timing.mean_us < 5000) == ("task", 90, True)
    assert any("give --step the name" in warning for warning in run.warnings)


def test_a_python_loop_that_overflows_the_later_trace_is_still_named():
    code = """
for number in range(500):
    train(), time.sleep(0.001)
    if number > 300:
        sum(each * each for each in range(400_000))  # <- the fault
"""
    script = write("train.py", TRAINING + code)
    cli("run", "--watch", "--out", "run", script)
    assert only(diag.load("run").runs[0], "slowdown").line == marked_line(script)


def test_a_hang_that_keeps_the_gil_is_read_from_outside_and_stays_after_ctrl_c():
    code = "import ctypes\nfor _ in range(200):\n    train()\nctypes.PyDLL(None).sleep(600)  # <- the fault\n"
    script = write("train.py", TRAINING + code)
    with running(*DIAG, "run", "--hang-after", "1", "--out", "run", script):
        wait_for_words("diag: hang at")
    assert only(diag.load("run").runs[0], "hang").line == marked_line(script)


def test_a_batch_job_that_waits_for_its_prefetch_queue_is_told_so_first():
    code = """
import queue, threading
batches = queue.Queue()
threading.Thread(target=lambda: [(time.sleep(0.02), batches.put(torch.ones(16))) for _ in range(80)]).start()
for _ in range(80):
    model(batches.get())  # <- the fault
"""
    script = write("embed.py", MODEL + code)
    assert cli("run", script).stdout.startswith(f"embed.py waits for work at embed.py:{marked_line(script)} for ")


def test_a_loop_that_paces_itself_with_an_event_is_no_server():
    code = "import threading\nfor _ in range(40):\n    threading.Event().wait(0.005)\n    model(torch.ones(16))\n"
    cli("run", "--out", "run", write("camera.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests, run.time_us() > 5000) == (None, True)


def test_a_server_that_tunes_its_model_once_stays_a_server():
    code = """
import concurrent.futures
def handle(number):
    model(torch.ones(16)).sum().backward()
    if number == 50:
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        optimizer.step(), optimizer.step()
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    list(pool.map(handle, range(80)))
"""
    cli("run", "--out", "run", write("serve.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests.count, run.traced.steps) == (80, 5)


def test_new_models_and_optimizers_for_each_fold_are_the_same_steps():
    code = """
for fold in range(3):
    pair = [torch.nn.Linear(16, 1) for _ in range(2)]
    optimizers = [torch.optim.SGD(each.parameters(), 0.001) for each in pair]
    for _ in range(100):
        for each, optimizer, seconds in zip(pair, optimizers, (0.001, 0.005)):
            each(torch.ones(16)).backward(), time.sleep(seconds), optimizer.step()
"""
    cli("run", "--out", "run", write("folds.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.whole_run.steps, "slowdown" in codes(run)) == (300, False)


def test_a_request_that_calls_the_model_many_times_counts_once():
    code = """
import concurrent.futures
def handle():
    for _ in range(20):
        model(torch.ones(16))
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    for _ in range(10):
        pool.submit(handle).result()
"""
    cli("run", "--out", "run", write("serve.py", MODEL + code))
    assert diag.load("run").runs[0].requests.count in (10, 11), "diag knows no handler yet at the first two calls"


def test_a_servers_second_model_is_found():
    code = """
import concurrent.futures
class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.03)
        return super().forward(x)
second = Slow(16, 1)
def quick():
    model(torch.ones(16))
def slow():
    second(torch.ones(16))
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    for handlers in [[quick]] * 10 + [[quick, slow]] * 100:
        [pool.submit(handler).result() for handler in handlers]
"""
    cli("run", "--out", "run", write("serve.py", MODEL + code))
    requests = diag.load("run").runs[0].requests
    assert requests.count > 170 and requests.utilisation > 0.6


def test_training_after_a_pass_in_a_pool_is_no_server_and_keeps_no_model_alive():
    code = """
import concurrent.futures, gc, weakref
def embed_all():
    encoder = torch.nn.Linear(16, 16)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda number: encoder(torch.ones(16)).sum().item(), range(8)))
    return weakref.ref(encoder)
encoder = embed_all()
gc.collect()
print(encoder())
"""
    script = write("train.py", MODEL + code + TRAINING + "for _ in range(40):\n    train()\n")
    assert cli("run", "--out", "run", script).stdout.startswith("None")
    (run,) = diag.load("run").runs
    assert (run.requests, run.environment["step"], run.traced.steps) == (None, "one SGD.step()", 5)


@pytest.mark.probes
def test_a_watched_generator_still_compiles_whole():
    code = """
def pieces(x):
    yield x + 1
for _ in range(40):
    list(pieces(torch.ones(1)))
print(torch.compile(lambda x: sum(pieces(x)), backend="eager", fullgraph=True)(torch.ones(1)))
"""
    assert cli("run", "--step", "pieces", write("s.py", MODEL + code)).stdout.startswith("tensor([2.])")


def test_a_server_that_polls_is_one_when_told():
    code = "def handle():\n    model(torch.ones(16))\nfor _ in range(50):\n    time.sleep(0.02)\n    handle()\n"
    cli("run", "--server", "--step", "handle", "--out", "run", write("serve.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests.count, run.time_us() < 10_000) == (50, True)


def test_a_loop_over_a_loader_or_inside_one_coroutine_is_no_server():
    code = """
import asyncio
def infer(x):
    return model(x)
async def main():
    for x in torch.utils.data.DataLoader(torch.ones(200, 16), 4, num_workers=1):
        infer(x)
        await asyncio.sleep(0)
asyncio.run(main())
"""
    cli("run", "--out", "run", write("loop.py", MODEL + code))
    (run,) = diag.load("run").runs
    assert (run.requests, run.whole_run.steps, run.step.phases_us["data loading"] > 0) == (None, 50, True)


def test_checkpoints_and_evaluation_after_the_first_steps_get_their_share():
    code = """
for number in range(1, 501):
    model.train()
    train()
    time.sleep(0.002)
    if number % 100 == 0:
        time.sleep(0.3)  # <- the fault
    if number % 100 == 50:
        with torch.no_grad():
            for _ in range(5):
                model.eval()(torch.ones(4, 16))
                time.sleep(0.02)
"""
    script = write("train.py", TRAINING + code)
    cli("run", "--out", "run", script)
    (run,) = diag.load("run").runs
    pauses = {pause.cause: pause for pause in run.whole_run.pauses}
    assert (only(run, "periodic-stall").line, run.whole_run.steps) == (marked_line(script), 500)
    assert (pauses["sleep"].count, pauses["evaluation"].count) == (4, 5), "no step follows the last sleep"
    assert pauses["sleep"].total_us == pytest.approx(4 * 300_000, rel=0.2)
    assert pauses["evaluation"].total_us == pytest.approx(5 * 100_000, rel=0.3)
    assert "mean time per step" in Path("run/report.html").read_text()


def test_a_trace_only_on_request_and_no_more_than_allowed():
    script = write("train.py", TRAINING + "while True:\n    train()\n    time.sleep(0.005)  # <- the fault\n")
    assert "not a run folder" in cli("trigger", "run", status=2).stderr
    with running(*DIAG, "run", "--on-demand", "--max-traces", "1", "--out", "run", script):
        wait_for_words("The report is ready")
        assert not list(Path("run").rglob("*.gz"))
        assert stat.S_IMODE(Path("run/runs/script/control").stat().st_mode) == 0o700
        assert "1 process will trace" in cli("trigger", "run").stdout
        wait_for_words("The report has a new trace")
        assert "--max-traces" in cli("trigger", "run", status=2).stderr
    (run,) = diag.load("run").runs
    assert (only(run, "slow-line").line, run.trace) == (marked_line(script), "runs/script/later-1/trace.json.gz")
    assert "has ended" in cli("trigger", "run", status=2).stderr


RANKS = """
torch.distributed.init_process_group("gloo")
for number in range(10**6):
    train()
    if number == 50 and torch.distributed.get_rank() == 1:
        {fault}  # <- the fault
    torch.distributed.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize("diag_is", ["outside", "inside"])
def test_a_rank_that_hangs_is_named_with_the_collective_and_the_job_lives_on(diag_is):
    script = write("train.py", TRAINING + RANKS.format(fault="time.sleep(10**6)"))
    options = ("run", "--hang-after", "2", "--out", "run")
    command = (*DIAG, *options, "--", *TORCHRUN) if diag_is == "outside" else (*TORCHRUN, "-m", "diag", *options)
    with running(*command, script) as job:
        wait_for_words("diag: hang at")
        waiting, late = diag.load("run").runs
        assert job.poll() is None
    found = only(late, "hang")
    assert (found.line, found.cause, "hang" in codes(waiting)) == (marked_line(script), "rank-not-arrived", False)
    collectives = {process.rank: process.collective for process in late.stacks if process.rank is not None}
    assert collectives == {
        0: "in all_reduce (number 51 of its group)",
        1: "has not reached all_reduce (number 51 of its group)",
    }
    assert "hang" in codes(diag.analyze("run").runs[1])


def test_a_rank_that_computes_for_long_while_another_waits_is_no_hang():
    script = write(
        "train.py", TRAINING + RANKS.format(fault="while True: torch.ones(300, 300).mm(torch.ones(300, 300))")
    )
    with running(*DIAG, "run", "--hang-after", "1", "--out", "run", "--", *TORCHRUN, script):
        wait_until(Path("run/runs/script/standstill.json").exists, 90)
    runs = diag.load("run").runs
    assert not any(run.has("hang") for run in runs) and "diag: hang" not in Path("job.log").read_text()
    assert any(f"was at work at {script}:{marked_line(script)}" in note for note in runs[1].notes)


def test_a_loaders_worker_that_hangs_is_found_at_its_line():
    code = """
class Items(torch.utils.data.Dataset):
    def __getitem__(self, index):
        time.sleep(10**6 if index == 60 else 0)  # <- the fault
        return index
for _ in torch.utils.data.DataLoader(Items(), sampler=range(100), num_workers=1):
    train()
"""
    script = write("train.py", TRAINING + code)
    with running(*DIAG, "run", "--hang-after", "1", "--out", "run", script):
        wait_for_words("diag: hang at")
    found = only(diag.load("run").runs[0], "hang")
    assert (found.line, found.cause) == (marked_line(script), "loader-worker")


def test_waiting_after_the_training_loop_is_no_hang_and_no_name_gives_away_a_token():
    code = """
import queue, threading
threading.Thread(target=time.sleep, args=[600], name=f"upload {sys.argv[2]}", daemon=True).start()
for _ in range(40):
    train()
queue.Queue().get()
"""
    with running(
        *DIAG, "run", "--hang-after", "1", "--out", "run", write("s.py", TRAINING + code), "--token", "s3cret"
    ):
        wait_until(Path("run/runs/script/standstill.json").exists, 90)
    (run,) = diag.load("run").runs
    assert "hang" not in codes(run) and "upload <hidden>" in [thread.name for thread in run.stacks[0].threads]
    assert files_holding("run", "s3cret") == []


def test_a_ranks_helper_does_not_take_its_row():
    write("helper.py", MODEL + "for _ in range(10):\n    model(torch.ones(16))\n")
    code = "import subprocess\nsubprocess.run([sys.executable, 'helper.py'])\nfor _ in range(40):\n    train()\n"
    cli("run", "--out", "run", "--", *TORCHRUN, write("train.py", TRAINING + code))
    steps = {run.name: run.environment["step"] for run in diag.load("run").runs if run.rank is not None}
    assert steps == {"rank 0": "one SGD.step()", "rank 1": "one SGD.step()"}


def test_many_brief_helpers_do_not_use_up_the_rows():
    code = """
import multiprocessing
def helper(steps):
    for _ in range(steps):
        model(torch.ones(16))
for steps in [2] * 40 + [40]:
    (child := multiprocessing.get_context("fork").Process(target=helper, args=[steps])).start()
    child.join()
"""
    cli("run", "--out", "run", write("s.py", MODEL + code))
    assert [run.traced.steps for run in diag.load("run").runs] == [5]


def test_stop_waits_for_a_parents_save_and_passes_over_a_brief_helper():
    code = """
import multiprocessing
def engine(steps):
    for _ in range(steps):
        model(torch.ones(16)), time.sleep(0.002)
fork = multiprocessing.get_context("fork")
(helper := fork.Process(target=engine, args=[60])).start()
helper.join()
fork.Process(target=engine, args=[10**9]).start()
time.sleep(3)
with open("checkpoint", "wb", buffering=0) as file:
    for _ in range(50):
        file.write(bytes(100_000)), time.sleep(0.1)
time.sleep(600)
"""
    cli("run", "--stop", "--out", "run", "--", sys.executable, write("s.py", MODEL + code))
    assert (len(diag.load("run").runs), Path("checkpoint").stat().st_size) == (2, 5_000_000)


def test_without_its_installed_hook_diag_starts_through_sitecustomize(monkeypatch):
    write("mine/sitecustomize.py", "print('mine ran')")
    monkeypatch.setenv("PYTHONPATH", path := f"{Path('mine').resolve()}:{os.environ['PYTHONPATH']}")
    child = TRAINING + "import os\nprint(os.environ['PYTHONPATH'])\nfor _ in range(40):\n    train()\n"
    parent = f"import os, sys; os.system(sys.executable + ' {write('child.py', child)}')"
    unhooked = (
        "import diag.recording.parent.script_process as p, diag.cli.main as m; p.is_hook_installed = bool; m.main()"
    )
    command = [sys.executable, "-c", unhooked, "run", "--out", "run", write("parent.py", parent)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"mine ran\n{path}\n" in printed and diag.load("run").runs[0].traced.steps == 5


def test_stop_ends_a_server_whose_engine_has_gone_idle():
    code = """
import multiprocessing
fork = multiprocessing.get_context("fork")
def engine():
    while requests.get():
        model(torch.ones(16))
requests = fork.SimpleQueue()
(child := fork.Process(target=engine)).start()
for _ in range(45):
    requests.put(True), time.sleep(0.01)
child.join()
open("noticed", "w")
"""
    cli("run", "--stop", "--out", "run", write("s.py", MODEL + code))
    assert (diag.load("run").runs[0].requests.count, Path("noticed").exists()) == (45, False)


def test_stop_ends_the_launcher_before_it_can_go_on():
    write("train.py", TRAINING + "try:\n    while True:\n        train()\nfinally:\n    open('final.pt', 'w')\n")
    cli("run", "--stop", "--out", "run", "--", "sh", "-c", f"{' '.join(TORCHRUN)} train.py; touch uploaded")
    assert [(run.name, run.traced.steps) for run in diag.load("run").runs] == [("rank 0", 5), ("rank 1", 5)]
    assert not (Path("final.pt").exists() or Path("uploaded").exists())


def test_a_process_that_starts_after_the_job_has_ended_is_left_alone():
    write("train.py", TRAINING + "for _ in range(40):\n    train()\nopen('done', 'w')\n")
    later = f"(while [ ! -e go ]; do sleep 0.1; done; {sys.executable} train.py) > late.log 2>&1 &"
    assert "ran a model" in cli("run", "--out", "run", "--", "sh", "-c", later).stdout
    Path("go").touch()
    wait_until(Path("done").exists)
    assert [folder.name for folder in Path("run/runs").iterdir()] == ["script"]


def test_a_launchers_failure_is_reported_beside_its_childs_row():
    write("train.py", TRAINING + "for _ in range(40):\n    train()\n")
    done = cli(
        "run", "--out", "run", "--", "sh", "-c", f"{sys.executable} train.py --token s3cret-value; exit 7", status=7
    )
    assert "The command exited with status 7" in done.stdout
    assert [run.name for run in diag.load("run").runs] == ["train.py (process 1)"]
    assert "not a program" in cli("run", "--", "no-such-program", status=2).stderr


@pytest.mark.probes
def test_start_up_is_split_by_stage_and_function_with_the_reason_for_a_miss(monkeypatch):
    code = """
        import time, torch
        from torch._inductor import config
        class Slow(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                time.sleep(0.5)
        class Items(torch.utils.data.Dataset):
            def __getitem__(self, index):
                time.sleep(0.4 * (index == 0))
                return torch.ones(4)
        config.post_grad_custom_post_pass = lambda graph: None
        model = Slow()
        @torch.compile
        def predict(x):
            return model(x)
        with torch.no_grad():
            for number, x in enumerate(torch.utils.data.DataLoader(Items(), sampler=range(40))):
                began = time.perf_counter()
                predict(x)
                number or print(time.perf_counter() - began)
    """
    first_call_us = float(cli("run", "--out", "run", write("s.py", code)).stdout.partition("\n")[0]) * 1e6
    start_up = diag.load("run").runs[0].start_up
    (function,) = start_up.functions
    assert (function.name, function.compiles, function.cache_misses) == ("predict", 1, 1)
    assert "custom pass" in function.cache_reasons["bypassed"]
    assert {"dynamo", "aot_autograd", "inductor"} <= set(function.stages_us)
    assert function.total_us == pytest.approx(first_call_us, rel=0.1)
    assert start_up.stages_us["model"] == pytest.approx(500_000, rel=0.3)
    assert start_up.stages_us["first_batch"] == pytest.approx(400_000, rel=0.3)
    assert start_up.stages_us["imports"] > start_up.stages_us["other"]
