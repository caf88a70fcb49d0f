"""What a sweep's cells say together: host floors, turning points and crossings."""

from collections import defaultdict
from itertools import combinations, pairwise

from diag.analysis.comparison.stats import difference_of_medians, paired_difference
from diag.results import Cell, Crossing, Curve, MemoryGrowth, Run

Measured = tuple[Cell, Run]
USABLE_SHARE = 0.92  # of a GPU's memory: the CUDA context and the allocator's gaps take the rest
_DEVICE_PARTS = ("kernel", "memory", "communication")


def curves_and_crossings(cells: list[Measured]) -> tuple[list[Curve], list[Crossing]]:
    lines: dict[tuple[int | None, str | None, str], dict[int, Run]] = defaultdict(dict)
    for cell, run in cells:
        if cell.batch_size and run.timing and not run.simulated:
            lines[cell.seq_len, cell.dtype, cell.backend][cell.batch_size] = run
    curves = [_curve(*key, dict(sorted(runs.items()))) for key, runs in lines.items()]
    crossings = []
    for a, b in combinations(lines, 2):
        if a[:2] == b[:2]:
            winners = [
                (size, _winner(a[2], lines[a][size], b[2], lines[b][size]))
                for size in sorted(lines[a].keys() & lines[b])
            ]
            clear = [(size, winner) for size, winner in winners if winner]
            crossings += [
                Crossing(seq_len=a[0], dtype=a[1], between=(small, large), faster_before=first, faster_after=second)
                for (small, first), (large, second) in pairwise(clear)
                if first != second
            ]
    return curves, crossings


def _winner(name_a: str, a: Run, name_b: str, b: Run) -> str | None:
    assert a.timing and b.timing
    rounds = a.timing.rounds_us, b.timing.rounds_us
    verdict = difference_of_medians(*rounds).verdict()
    # The cell's own verdict comes from pairs of rounds, where the backends took turns.
    if len(rounds[0]) == len(rounds[1]) and paired_difference(*rounds).verdict() != verdict:
        return None
    return {"faster": name_b, "slower": name_a, "same": None}[verdict]


def _curve(seq_len: int | None, dtype: str | None, backend: str, runs: dict[int, Run]) -> Curve:
    floor_us, origin = _floor(runs)
    turning = None
    for size, run in reversed(runs.items()):
        if not _kernels_limit(run, floor_us):
            break
        turning = size
    return Curve(
        backend=backend, seq_len=seq_len, dtype=dtype, floor_us=floor_us, floor_from=origin, kernel_bound_from=turning
    )


def _kernels_limit(run: Run, floor_us: float | None) -> bool:
    if run.on_gpu or floor_us is None:
        return run.bound in _DEVICE_PARTS
    # A CPU's kernel time holds fixed costs, and an opaque runtime's is unknown: go by growth above the floor.
    return run.bound != "host" and (run.time_us() or 0) > 2 * floor_us


def _floor(runs: dict[int, Run]) -> tuple[float | None, str]:
    (small, first), *rest = runs.items()
    first_us = first.time_us() or 0
    if first.on_gpu and first.step:
        thread = first.step.host_thread
        return min(sum(thread.classes().values()) - thread.waiting_us, first_us), f"the host's work at batch {small}"
    if not rest:
        return None, "one batch size is too few to fit"
    # On a CPU, operators' fixed costs hide in kernel time, so extend the line to an empty batch.
    large, second = rest[0]
    slope = max(((second.time_us() or 0) - first_us) / (large - small), 0)
    at_least = min(first.step.host_us, first_us) if first.step else 0
    fastest_us = min(run.time_us() or first_us for run in runs.values())
    return min(max(first_us - slope * small, at_least), fastest_us), f"a rough fit through batches {small} and {large}"


def memory_growth(cells: list[Measured]) -> list[MemoryGrowth]:
    lines: dict[tuple[int | None, str | None, str], dict[int, Run]] = defaultdict(dict)
    for cell, run in cells:
        if cell.batch_size and run.peak_memory_bytes:
            lines[cell.seq_len, cell.dtype, cell.backend][cell.batch_size] = run
    found = []
    for (seq_len, dtype, backend), runs in lines.items():
        if len(runs) < 2:
            continue
        small, large = sorted(runs)[-2:]  # at a small batch the peak may lie in the optimizer's step instead
        low, high = (runs[size].peak_memory_bytes or 0 for size in (small, large))
        each = max((high - low) / (large - small), 0)
        capacity = max(run.memory.capacity_bytes or 0 if run.memory else 0 for run in runs.values())
        room = USABLE_SHARE * capacity - (high - each * large)
        found.append(
            MemoryGrowth(
                backend=backend,
                seq_len=seq_len,
                dtype=dtype,
                fixed_bytes=high - each * large,
                bytes_per_sample=each,
                largest_batch=int(room / each) if each and room > 0 else None,
            )
        )
    return found


def add_dtype_speedups(cells: list[Cell]) -> None:
    timed = [cell for cell in cells if cell.step_us and not cell.simulated]
    first = {(c.batch_size, c.seq_len, c.backend): c.step_us for c in timed if c.dtype == cells[0].dtype}
    for cell in timed if len({cell.dtype for cell in cells}) > 1 else ():
        if (first_us := first.get((cell.batch_size, cell.seq_len, cell.backend))) and cell.step_us:
            cell.dtype_speedup = first_us / cell.step_us
