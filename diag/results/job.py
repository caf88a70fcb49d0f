"""A job from its start to its end: start-up, the clock on every step, requests, and the stacks of a hang."""

from typing import Literal

from msgspec import Struct

from diag.results.findings import Caller, Finding

COMPILE_STAGES = ("dynamo", "aot_autograd", "inductor", "kernel_compilation", "autotuning", "graph_capture", "thunder")
_STARVED_BELOW = 0.8
CacheReason = Literal["empty", "changed", "guards", "bypassed", "disabled"]


class CompiledFunction(Struct, kw_only=True):
    name: str
    file: str | None = None
    line: int | None = None
    compiles: int = 0  # more than one after a graph break or a recompile
    total_us: float = 0.0
    stages_us: dict[str, float] = {}
    cache_hits: int = 0
    cache_misses: int = 0
    cache_reasons: dict[CacheReason, str] = {}  # of the misses, each with torch's own words if it gave any


class StartUp(Struct, kw_only=True):
    """The time before the steady steps."""

    total_us: float
    stages_us: dict[str, float]
    first_call_stages_us: dict[str, float] = {}
    functions: list[CompiledFunction] = []

    def compiling_us(self) -> float:
        return sum(self.stages_us.get(stage, 0) for stage in COMPILE_STAGES)


class Stretch(Struct, kw_only=True):
    """Consecutive steps of one kind."""

    first_step: int
    steps: int
    total_us: float
    typical_us: float  # the median; on a GPU the mean, because the host runs ahead and then waits


class Pause(Struct, kw_only=True):
    """Work that recurs between the steps or in some of them."""

    cause: str
    file: str | None = None
    line: int | None = None
    count: int
    total_us: float
    share: float  # of the clocked time


class LineChange(Struct, kw_only=True):
    file: str
    line: int
    source: str | None = None
    early_us: float  # per step, without the user's other lines that it calls
    later_us: float


class LineRuns(Struct, kw_only=True):
    file: str
    line: int
    source: str | None = None
    runs: int


class LaterTrace(Struct, kw_only=True):
    first_step: int
    reason: Literal["slowdown", "request"]
    trace: str | None = None
    step_us: float | None = None
    early_step_us: float | None = None
    lines: list[LineChange] = []  # those that grew most come first
    most_run: LineRuns | None = None  # where a long Python loop used up the budget for stacks
    findings: list[Finding] = []


class WholeRun(Struct, kw_only=True):
    steps: int
    clocked_us: float  # without the steps that diag timed or traced, and without a server's idle time
    kind: str | None = None  # of the stretches
    stretches: list[Stretch] = []
    pauses: list[Pause] = []
    later_traces: list[LaterTrace] = []


class Requests(Struct, kw_only=True):
    unit: Literal["request", "batch", "task", "model call"] = "request"
    marked_by: str  # what diag took for one
    waits_at: Caller | None = None  # the line at which the user's own loop waits for work
    count: int
    timed: int  # those in the latencies: not the first few, nor any that diag's tracing held up
    median_us: float | None = None
    p99_us: float | None = None
    first_token_us: float | None = None  # the median time until the first decode step
    utilisation: float | None = None  # the share of the time in which at least one request was being worked on
    most_at_once: int = 1

    def may_be_starved(self) -> bool:
        """A batch job that waits for its own data looks just like a server with few requests."""
        return self.waits_at is not None and (self.utilisation or 1) < _STARVED_BELOW


class Frame(Struct, frozen=True, kw_only=True):
    file: str
    line: int
    function: str
    is_users: bool = False


class ThreadStack(Struct, kw_only=True):
    name: str
    runs_steps: bool = False
    frames: list[Frame] = []  # innermost first


class ProcessStacks(Struct, kw_only=True):
    pid: int
    name: str
    rank: int | None = None
    step: int | None = None  # the last that it finished; None where it runs no model
    collective: str | None = None  # the one that it is in, or has not reached
    threads: list[ThreadStack] = []
    unread: str | None = None  # why there are no stacks
