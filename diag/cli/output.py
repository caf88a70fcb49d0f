"""Progress while a command works, and its report and exit status at the end."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from diag.cli.options import VERBOSE
from diag.cli.settings import IGNORED
from diag.units import for_log

if TYPE_CHECKING:
    from diag.results import Results

_QUIET_S = 0.5  # work that ends sooner shows no progress


@contextmanager
def progress(after_s: float = 0.0) -> Iterator[Callable[[str, float | None], None]]:
    """A live bar on a terminal. In a log, a line for each new stage."""
    began, last = time.monotonic(), ""
    bar: Any = None

    def report(label: str, done: float | None) -> None:
        nonlocal last, bar
        if time.monotonic() - began < after_s:
            return
        label = for_log(label)
        if sys.stderr.isatty():
            bar = bar or _new_bar()
            if label != last:
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(label, total=None if done is None else 1)
            bar.update(bar.task_ids[0], completed=done)
        elif label != last:
            click.echo(f"[{time.monotonic() - began:4.0f} s] {label}", err=True)
        last = label

    try:
        yield report
    finally:
        if bar:
            bar.stop()


def reading_progress() -> Any:
    return progress(after_s=_QUIET_S)


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn())
    # Redrawn seldom: it shares the cores with the steps that are being timed.
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False)
    bar.start()
    return bar


def conclude(
    results: "Results",
    as_json: bool,
    fail_on: Collection[str],
    max_slowdown: float | None = None,
    max_increase: Mapping[str, float] | None = None,
    quiet: bool = False,
    ran_script: bool = False,
) -> int:
    from diag import gates, store
    from diag.report.github import report_to_github
    from diag.report.publish import publish
    from diag.rules.accepting import accept

    if accept(results, click.get_current_context().meta.get(IGNORED, ())) and results.folder:
        publish(results, Path(results.folder))
    if not quiet:
        report_to_github(results)
    if as_json:
        # The same text to a JSON reader, and no command to a CI runner.
        sys.stdout.buffer.write(store.document(results).replace(b"##", rb"#\u0023"))
        sys.stdout.flush()
    elif not quiet:
        from diag.report.terminal import show

        show(results, click.get_current_context().meta[VERBOSE])
    judgements = gates.judge(results, gates.Gates(fail_on, max_slowdown, max_increase or {}))
    lines = [f"{outcome.value}: {reason}" for outcome, reason in judgements]
    if as_json or quiet:
        lines += [f"{run.name} {run.status}: {run.error}" for run in results.runs if run.error]
    for line in (*lines, *results.unsaved):
        click.echo(f"diag: {for_log(line)}", err=True)
    return (gates.exit_status_after_script if ran_script else gates.exit_status)(results, judgements)
