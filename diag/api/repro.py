"""A script and a report that show a result to somebody who does not have diag."""

import os
from datetime import datetime
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.export.repro_scripts import hub_model, model_script, operator_script, thunder_repairs_module, uses_thunder
from diag.recording.imported_code import changed_since, stamp_of, stamps_in
from diag.recording.locations import is_users
from diag.report.markdown import as_markdown, as_text
from diag.results import Results, Run
from diag.units import duration

_VERSIONS = ("python", "torch", "cuda", "thunder", "transformers", "triton", "threads", "tf32")


def write_repro(run: Path, out: Path, operator: str | None = None) -> list[Path]:
    results = store.load_results(run)
    runs = [each for each in results.runs if each.time_us()]
    if not runs:
        raise DiagError(f"{run} has no step time to reproduce.")
    files = _of_operator(runs, operator) if operator else _of_model(results, runs, run if run.is_dir() else run.parent)
    if taken := next((name for name in files if (out / name).exists()), None):
        raise DiagError(f"{out} already holds {taken}. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        store.write_atomically(out / name, text)
    return [out / name for name in files]


def _of_model(results: Results, runs: list[Run], folder: Path) -> dict[str, str | bytes]:
    target, is_from_hub = Path(results.target), results.target.startswith("hf:")
    if results.command != "profile" or not (is_from_hub or target.suffix == ".py"):
        raise DiagError(
            "diag can reproduce a whole model only from a `diag profile` run of a file or hf: model. For this run, "
            "use --operator."
        )
    if not (is_from_hub or target.is_file()):
        raise DiagError(f"{target} was not found. Run `diag repro` from the folder in which you profiled it.")
    if not is_from_hub:
        _check_unchanged(target, results, folder)
    report = as_markdown(results).replace(str(target.resolve().parent) + os.sep, "")
    repairs = "".join(dict.fromkeys(f"\n- {as_text(repair)}" for run in runs for repair in run.repairs))
    repaired = (
        f"\n`thunder_repairs.py` applies these workarounds, as the original run did:{repairs}\n" if repairs else ""
    )
    shapes = runs[0].environment.get("inputs", "")
    files: dict[str, str | bytes] = {
        "repro.py": model_script(runs),
        "model.py": hub_model(results.target.removeprefix("hf:"), runs[0]) if is_from_hub else target.read_bytes(),
        "report.md": f"Run `python repro.py`. Inputs: {as_text(shapes)}.\n\n{_versions(runs)}\n{repaired}\n{report}",
    }
    return files | {"thunder_repairs.py": thunder_repairs_module()} if uses_thunder(runs) else files


def _check_unchanged(target: Path, results: Results, folder: Path) -> None:
    """The times belong to the code that ran: the target, and the user's modules that it imports."""
    stamps = {file: stamp for own in stamps_in(folder) for file, stamp in own.items() if is_users(file)}
    if stamps:
        ran = [stamp for file, stamp in stamps.items() if Path(file).name == target.name]
        changed = changed_since({file: stamp for file, stamp in stamps.items() if Path(file).exists()})
        changed = changed if stamp_of(str(target)) in ran else str(target)
    else:  # a run that recorded none, or its results alone
        is_newer = target.stat().st_mtime > datetime.fromisoformat(results.created).timestamp() + 1
        changed = str(target) if is_newer else None
    if changed:
        raise DiagError(f"{changed} has changed since this run, so its times no longer apply. Profile it again.")


def _of_operator(runs: list[Run], wanted: str) -> dict[str, str | bytes]:
    rows = [(run, row) for run in runs for row in run.operator_shapes if row.name in (wanted, f"aten::{wanted}")]
    if not rows:
        known = list(dict.fromkeys(row.name for run in runs for row in run.operator_shapes))[:8]
        hint = (
            f"Its operators include {', '.join(known)}."
            if known
            else "It has no operator shapes: record the trace with record_shapes=True."
        )
        raise DiagError(f"This run has no operator '{wanted}'. {hint}")
    run, row = max(rows, key=lambda pair: pair[1].kernel_us)
    share = f", which is {row.peak_share:.0%} of the device's {row.limit} peak" if row.peak_share else ""
    report = as_text(
        f"{row.name} on {row.dtype} inputs of {row.shapes} takes {duration(row.kernel_us / row.count)}{share}."
    )
    report += f"\n\nRun `python repro.py`.\n\n{_versions([run])}\n"
    return {"repro.py": operator_script(run, row), "report.md": report}


def _versions(runs: list[Run]) -> str:
    known = {key: run.environment[key] for run in runs for key in _VERSIONS if key in run.environment}
    return as_text(", ".join([runs[0].device or "unknown device", *(f"{key} {value}" for key, value in known.items())]))
