"""What `diag run` saves about the rest of a job, beside the evidence of its first steps."""

from typing import Literal

from msgspec import Struct

from diag.evidence import Location, Stall
from diag.results import Stretch, ThreadStack

LATENCY_BASE = 1.01  # a histogram counts each time under its logarithm to this base, in microseconds
# A shared machine's own pace changes by less, most of the time.
SLOWDOWN_RATIO = 1.5


class Pauses(Struct, kw_only=True):
    """The long steps that spent their extra time in one place."""

    sample: Stall
    count: int
    lost_us: float
    is_in_usual_steps: bool  # steps of ordinary length are often found there too


class LaterRecording(Struct, kw_only=True):
    folder: str
    first_step: int
    reason: Literal["slowdown", "request"]


class RequestLog(Struct, kw_only=True):
    marked_by: str = ""
    waits_at: Location = Location()  # where the loop is the user's own
    is_model_call: bool = False  # diag found nothing around the model's call that marks a request
    is_batched: bool = False  # the server goes on working from one request to the next
    is_part: bool = False  # an event loop hands this work to a pool, so a request may be more
    calls_outside: int = 0  # of the model, while no call of the named function was under way
    count: int = 0
    latencies: dict[int, int] = {}
    first_tokens: dict[int, int] = {}
    busy_us: float = 0.0
    idle_us: float = 0.0
    most_at_once: int = 0
    overlapped_steps: int = 0  # of those that diag timed or traced


class Pulse(Struct, kw_only=True):
    """What the process that watches over the job needs to know."""

    host: str = ""
    pid: int = 0
    steps_of_any_kind: int = 0
    stepped_at_s: float = 0.0  # by the calendar
    longest_us: float = 0.0
    requests_in_work: int = 0
    recordings_done: int = 0
    traces_left: int = 0
    has_ended: bool = False


class ClockLog(Struct, kw_only=True):
    """clock.json: every step of one process, in bounded space."""

    pulse: Pulse
    steps: int = 0
    stretches: dict[str, list[Stretch]] = {}  # by kind of step
    pauses: list[Pauses] = []
    evaluations: int = 0
    evaluation_us: float = 0.0
    evaluates_at: Location = Location()
    lines: list[Stall] = []
    line_samples: list[tuple[int, int]] = []  # a step, and the position among the lines of where it was found
    requests: RequestLog | None = None
    later: list[LaterRecording] = []


class Collectives(Struct, kw_only=True):
    """One process group, as one of its ranks sees it."""

    ranks: list[int]
    begun: int  # how many collectives this rank has started in it
    unfinished: str | None = None  # by the Flight Recorder


class Snapshot(Struct, kw_only=True):
    """One look at one process."""

    threads: list[ThreadStack] = []
    sources: dict[str, str] = {}  # of the user's lines, by file:line
    groups: dict[str, Collectives] = {}
    is_in_step: bool = True  # False where the loop has ended, or may just be waiting for input
    waits_for_device: bool = False
    network_wakes: int = 0  # how often the steps' thread has woken, if it is in a network call
    spins: bool = False  # the steps' thread is in a loop that calls nothing
    is_from_outside: bool = False  # by py-spy, which gives only the stacks
    unread: str | None = None


class StillProcess(Struct, kw_only=True):
    pid: int
    name: str
    folder: str | None = None  # of its evidence, if it runs a model
    step: int | None = None
    cpu_share: float = 0.0  # of one core, during the snapshots
    io_bytes: int = 0
    snapshots: list[Snapshot] = []


class Standstill(Struct, kw_only=True):
    """standstill.json: the job's processes, after its steps had stopped for long."""

    still_us: float
    longest_us: float  # of any step before
    processes: list[StillProcess]
    is_over: bool = False  # the steps went on, or the job ended well
