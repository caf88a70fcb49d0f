"""Whether the split describes the untraced step."""

import json
import statistics
from collections.abc import Iterator

from benchmarks.measuring import DIAG, SAMPLES, Figure, Workshop

_RUNS = 10


def figures(shop: Workshop) -> Iterator[Figure]:
    for where, command in (
        ("on the CPU", (*DIAG, "profile", "--device", "cpu")),
        ("on the simulated GPU", (shop.cuda_python, "-m", "diag", "profile", "--simulate", "a100")),
    ):
        runs = [json.loads(shop.cost(*command, SAMPLES / "vit.py", "--json").output)["runs"][0] for _ in range(_RUNS)]
        residual, drift, overhead = (
            [abs(run["step"][figure]) / run["timing"]["median_us"] for run in runs]
            for figure in ("residual_us", "drift_us", "profiler_cost_us")
        )
        is_met = statistics.median(residual) < 0.05 and max(residual) <= 0.15
        yield Figure(f"The ViT's residual {where}", _spread(residual), "median under 5%, none over 15%", is_met)
        yield Figure("Drift taken out", _spread(drift))
        yield Figure("Profiler overhead taken out", _spread(overhead))


def _spread(shares: list[float]) -> str:
    return f"median {statistics.median(shares):.1%}, at most {max(shares):.1%}, in {len(shares)} runs"
