"""Whether each line of the call tree agrees with its own stopwatch in the steps that were not traced."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import diag
from benchmarks.measuring import DIAG, Figure, Workshop

PLANTS = {
    "short sleep": "time.sleep(0.003)",
    "long sleep": "time.sleep(0.008)",
    "product": "matrix @ matrix",
    "NumPy sort": "np.sort(numbers)",
    "Python loop": "count(20_000)",
    "list search": "search(1000)",
    "spin": "spin(0.003)",
    "small operators": "sum(matrix[0])",
}
MIXES = {
    "Between operators": ["Python loop", "product", "NumPy sort", "small operators", "spin"],
    "In one gap": ["short sleep", "Python loop", "NumPy sort"],
    "Two loops in one gap": ["Python loop", "list search"],
    "A loop and a spin in one gap": ["Python loop", "spin"],
}
_RUNS, _TRACED = 5, 12
_HEAD = """import json, sys, time, numpy as np, torch
torch.set_num_threads(1)
model, matrix, numbers, rows = torch.nn.Linear(64, 64), torch.randn(640, 640), np.random.rand(600_000), []
def count(times):
    total = 0
    for n in range(times):
        total += n % 7
def search(times, haystack=list(range(300))):
    for n in range(times):
        found = -1 in haystack
def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass
for step in range(50):
    model(torch.ones(64))
    ticks = [time.perf_counter()]
"""
_TAIL = """    if not torch.autograd._profiler_enabled():
        rows.append([b - a for a, b in zip(ticks, ticks[1:])])
json.dump(rows, open(sys.argv[1], "w"))
"""


def stopwatch_errors(run_diag: Callable[..., object], folder: Path, plants: Sequence[str]) -> dict[str, float]:
    script, ticks = folder / "planted.py", folder / "ticks.json"
    body = "".join(f"    {PLANTS[plant]}\n    ticks.append(time.perf_counter())\n" for plant in plants)
    script.write_text(_HEAD + body + _TAIL)
    run_diag("run", "--traced", _TRACED, "--out", folder / "run", script, ticks)
    (run,), rows = diag.load(folder / "run").runs, json.loads(ticks.read_text())[5:]
    errors = {}
    for number, plant in enumerate(plants):
        line = _HEAD.count("\n") + 1 + 2 * number
        in_tree_us = sum(call.total_us for call in run.calls if call.line == line)
        errors[plant] = in_tree_us / statistics.median(1e6 * row[number] for row in rows) - 1
    return errors


def figures(shop: Workshop) -> Iterator[Figure]:
    for mix, plants in MIXES.items():
        runs = []
        for folder in (shop.new_out() for _ in range(_RUNS)):
            folder.mkdir()
            runs.append(stopwatch_errors(partial(shop.cost, *DIAG), folder, plants))
        for plant in plants:
            low, *_, high = errors = sorted(run[plant] for run in runs)
            usual = statistics.median(errors)
            yield Figure(f"{mix}: {plant}", f"{usual:+.0%} ({low:+.0%} to {high:+.0%})", "within 10%", abs(usual) < 0.1)
