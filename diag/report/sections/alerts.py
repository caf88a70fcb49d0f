"""What the reader must know before any figure."""

from collections.abc import Iterator

from diag.gpus import SIMULATED_MARK
from diag.report.blocks import (
    Alert,
    Block,
)
from diag.report.wording import place, some_of
from diag.results import Results, Run


def alerts(results: Results) -> Iterator[Block]:
    texts = [*_simulation(results), *results.warnings, *_warnings(results.runs)]
    if results.interrupted:
        texts.append("Interrupted: this is what had finished.")
    yield from map(Alert, [*texts, *_failures(results), *_outputs(results.runs)])


def _simulation(results: Results) -> Iterator[str]:
    simulated = [run for run in results.runs if run.simulated]
    if not simulated:
        return
    devices = " and ".join(dict.fromkeys((run.device or "GPU").removesuffix(SIMULATED_MARK) for run in simulated))
    whose = "" if len(simulated) == sum(bool(run.device) for run in results.runs) else f" for {simulated[0].name}"
    yield (
        f"Simulated {devices}{whose}: no kernel ran. Times are this machine's host time alone, and a real step may "
        "take longer. Outputs are not real."
    )
    reads = [read for run in simulated for read in run.transfers if read.kind == "to host"]
    if places := list(dict.fromkeys(place(read) or "library code" for read in reads)):
        yield (
            f"The step reads values from the GPU, at {some_of(places, 6)}. Most simulated values are zeros, so if the "
            "code branches on them, or sizes a tensor by them, the real path may differ."
        )


def _warnings(runs: list[Run]) -> Iterator[str]:
    shared = [warning for warning in (runs[0].warnings if runs else []) if all(warning in run.warnings for run in runs)]
    yield from shared
    yield from (f"{run.name}: {warning}" for run in runs for warning in run.warnings if warning not in shared)


def _failures(results: Results) -> Iterator[str]:
    for run in results.runs:
        if run.status == "unavailable":
            yield f"{run.name} is unavailable: {run.error}"
        elif run.status == "failed":
            yield f"{run.name} {'could not be measured' if results.script_status == 0 else 'failed'}: {run.error}"


def _outputs(runs: list[Run]) -> Iterator[str]:
    checked = [(run.name, run.outputs) for run in runs if run.outputs]
    for name, outputs in checked:
        if outputs.status == "mismatch":
            yield f"{name} gives different outputs from the baseline."
    if unchecked := {name: outputs.detail for name, outputs in checked if outputs.status == "not comparable"}:
        yield f"Outputs were not checked for {', '.join(unchecked)}: {next(iter(unchecked.values()))}."
