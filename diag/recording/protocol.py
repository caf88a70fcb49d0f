"""The stages that a worker is asked for, and what it answers after each."""

from enum import Enum
from typing import Literal

from msgspec import Struct

from diag.evidence import Evidence

REPLY_MARK = b"diag-reply "  # start-up hooks may print before the worker takes over its output
JOB_FILE, REPLY_FILE = "job.json", "replies"  # for an unattended worker
TRACE_TURNS = 8
Failure = Literal["bad-input", "unavailable", "out-of-memory", "device-busy", "disk-full", "failed"]


class Stage(Enum):
    """Each value says what the worker is doing."""

    START = "starting"
    LOAD = "loading the target"
    FIRST_CALL = "in the first call"
    SETTLE = "in its next calls"
    CHECK_OUTPUTS = "checking outputs"
    WARM_UP = "warming up"
    TIMED_ROUND = "being timed"
    END_TIMING = "reading its peak memory"
    TRACE_TURN = "being traced"
    STACKS = "recording stacks"
    FIND_HAZARDS = "looking for CUDA-graph hazards"
    MARKED_STEPS = "being captured"
    FINISH = "finishing"


class Reply(Struct, kw_only=True):
    evidence: Evidence | None = None
    failure: Failure | None = None
    message: str = ""
