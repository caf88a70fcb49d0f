"""Turns a request into one job for each backend, and a scheduler with a run folder of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.recording.backend_names import parse_backend
from diag.recording.options import Job, Options, check_target
from diag.recording.parent.scheduler import Progress, Scheduler
from diag.recording.simulator.environment import prepare_simulator
from diag.store import PathLike


def jobs_for(target: str, backends: str | Sequence[str], options: Options) -> list[Job]:
    specs = [spec.strip() for spec in (backends.split(",") if isinstance(backends, str) else backends) if spec.strip()]
    if not specs:
        raise DiagError("Name at least one backend, such as eager.")
    check_target(target, options)
    jobs = []
    for position, spec in enumerate(specs):
        parse_backend(spec)
        repeat = specs[: position + 1].count(spec)
        name = spec if repeat == 1 else f"{spec}#{repeat}"
        jobs.append(Job(name=name, target=target, backend=spec, options=options, peers=tuple(specs)))
    return jobs


@contextmanager
def new_scheduler(
    command: str, label: str, jobs: list[Job], out: PathLike | None, progress: Progress | None
) -> Iterator[Scheduler]:
    store.check_free(out)
    if jobs[0].options.simulate:
        prepare_simulator(progress)
    folder = store.new_folder(out, Path(label).stem)
    try:
        yield Scheduler(folder, store.new_manifest(command, label), jobs, progress)
    except DiagError:
        with suppress(OSError):
            folder.rmdir()  # only if it is empty
        raise
