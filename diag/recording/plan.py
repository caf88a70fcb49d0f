"""How a script's steps are divided up, and where its evidence goes. Imports no torch."""

import hashlib
import os
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.recording.launchers import rank_and_world

_RANKS_START_WITHIN_S = 2.0
CUPTI_STAYS = (
    "The profiler's CUDA hooks (CUPTI) stay attached until the script ends, and can slow a host-bound step by a third. "
    "For a long job, use --stop, and then restart the job without diag."
)


@dataclass(frozen=True)
class StepPlan:
    warmup: int = 5
    timed: int = 20
    traced: int = 5
    max_events: int | None = None  # in each trace

    def __post_init__(self) -> None:
        if self.warmup < 1 or self.timed < 0 or self.traced < 1:
            raise DiagError(
                "diag needs at least one warm-up step and one traced step, and no negative number of timed steps."
            )
        if self.max_events is not None and self.max_events < 1:
            raise DiagError(f"max_events must be above zero, not {self.max_events}.")

    @property
    def total(self) -> int:
        """With one step for the profiler's start-up, and one for stacks."""
        return self.warmup + self.timed + self.traced + 2


@dataclass(frozen=True)
class ScriptSettings:
    """What `diag run` tells the script's process."""

    evidence_folder: str
    name: str
    plan: StepPlan
    n_arguments: int
    step: str | None
    stop: bool
    simulate: str | None


def _job_mark() -> str:
    """The same on every rank of a job, and on none of an earlier job, which may have left some ranks' folders."""
    get = os.environ.get
    parts = [get("TORCHELASTIC_RUN_ID", "").replace("none", ""), get("SLURM_JOB_ID", ""), get("SLURM_STEP_ID", "")]
    parts.append(get("PMIX_NAMESPACE", ""))  # mpirun's name for the job
    if get("LOCAL_WORLD_SIZE") == get("WORLD_SIZE"):  # one machine, where torchrun makes a folder for each attempt
        parts.append(os.path.dirname(os.path.dirname(get("TORCHELASTIC_ERROR_FILE", ""))))
    attempt = get("TORCHELASTIC_RESTART_COUNT", "")
    return f"-{hashlib.sha256(ascii([parts, attempt]).encode()).hexdigest()[:8]}" if any(parts) else ""


def _folder_of_job(stem: str, own: Path) -> Path:
    """Every rank works out the same one: the latest, unless an earlier job made that.

    Without a mark, a folder that lacks this rank may be a partial job's. Another rank then finds its own place taken,
    and starts the next folder, so this one waits a moment for that.
    """

    def numbered(number: int) -> Path:
        return store.DEFAULT_ROOT / f"{stem}-{number}"

    number = next(number for number in count(1) if not numbered(number).exists())
    latest, following = numbered(number - 1), numbered(number)
    if number == 1 or (latest / own).exists():
        return following
    if not _job_mark() and time.time() - latest.stat().st_mtime > _RANKS_START_WITHIN_S:
        deadline = time.monotonic() + _RANKS_START_WITHIN_S
        while not following.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    return following if following.exists() else latest


def claim_evidence_folder(out: Path | None, target: str) -> tuple[Path, Path]:
    """The run folder, and this process's own folder in it."""
    job = rank_and_world()
    if job is None:
        folder = store.new_folder(out, Path(target).stem)
        evidence_folder = folder / store.EVIDENCE_FOLDERS / "script"
    else:
        stem = store.slug(f"{Path(target).stem[:30]}-{job[1]}ranks{_job_mark()}")
        own = Path(store.EVIDENCE_FOLDERS, f"rank-{job[0]}")
        folder = out or _folder_of_job(stem, own)
        evidence_folder = folder / own
        if evidence_folder.exists() or (folder / store.RESULTS).exists():
            raise DiagError(f"{folder} already holds a run, and a run is never overwritten. Choose another --out.")
        if any(not entry.name.startswith("rank-") for entry in evidence_folder.parent.glob("*")):
            raise DiagError(
                f"{evidence_folder.parent} holds files that do not belong to this job. Choose another --out."
            )
    try:
        evidence_folder.mkdir(parents=True)
    except OSError as error:
        raise DiagError(f"Cannot create {evidence_folder}: {error.strerror}.") from None
    if not out and not (ignore := store.DEFAULT_ROOT / ".gitignore").exists():
        store.write_atomically(ignore, "*\n")  # a script may refuse to train in a tree with untracked files
    store.save(folder / store.MANIFEST, store.new_manifest("run", target))
    return folder, evidence_folder.resolve()  # the script may change directory
