"""The typed, versioned records that diag returns and saves. docs/json.md describes them.

Fields may be added, with defaults. None may be renamed or removed: saved runs must keep opening.
"""

from importlib import import_module
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

SCHEMA_VERSION = 1
PARTS = ("kernel", "communication", "memory", "launch", "host", "unknown")
Status = Literal["ok", "failed", "unavailable"]
Basis = Literal["observed", "predicted"]
Verdict = Literal["faster", "slower", "same"]
Setting = str | int | float | bool | None
NOISE = "noise"  # the cause that stands for all those too small to tell apart
SAME_WITHIN = 0.03  # identical processes differ by about this much, from memory layout alone


class Timing(Struct, kw_only=True):
    median_us: float
    ci_us: tuple[float, float]
    first_call_us: float | None = None
    compile_cache: str | None = None
    rounds_us: list[float] = []
    steps_per_round: int = 0
    sync: str = "round"


class Parts(Struct, kw_only=True):
    wall_us: float = 0.0
    kernel_us: float = 0.0
    communication_us: float = 0.0
    memory_us: float = 0.0
    launch_us: float = 0.0
    host_us: float = 0.0
    unknown_us: float = 0.0

    def parts(self) -> dict[str, float]:
        return {part: getattr(self, f"{part}_us") for part in PARTS}


class Traced(Parts, kw_only=True):
    steps: int = 0
    steps_from: str = ""
    is_steps: bool = True  # False where the one window is the whole trace
    is_start_up: bool = False  # the one window is mostly compiling and loading
    typical_us: list[float] = []  # wall time of each step behind Run.step
    repeats: int = 0  # where only kernel names repeat: a repeat may be a layer and not a step


class HostSplit(Struct, kw_only=True):
    python_us: float = 0.0
    dispatch_us: float = 0.0
    guards_us: float = 0.0
    cuda_api_us: float = 0.0
    dataloader_us: float = 0.0
    compile_us: float = 0.0
    profiler_us: float = 0.0
    unclassified_us: float = 0.0  # the trace has no operators, so Python cannot be told from the rest

    def classes(self) -> dict[str, float]:
        return {name.removesuffix("_us"): getattr(self, name) for name in self.__struct_fields__}


class HostThread(HostSplit, kw_only=True):
    launch_calls_us: float = 0.0
    waiting_us: float = 0.0
    compute_us: float = 0.0  # CPU runs only: there the thread runs the kernels itself


class Step(Parts, kw_only=True):
    queued_us: float = 0.0
    residual_us: float = 0.0
    host: HostSplit = field(default_factory=HostSplit)
    host_thread: HostThread = field(default_factory=HostThread)
    launches: float = 0.0
    kernels: float = 0.0
    between_ranges_us: float = 0.0  # where a named range marks the step: the time since the step before
    profiler_cost_us: float = 0.0  # taken out of the trace
    profiler_in_kernels_us: float = 0.0  # only in saved results: a CPU's kernel time once kept this much of it
    drift_us: float = 0.0  # added to the trace, for the machine's change of pace between timing and tracing
    share_margins: dict[str, float] = {}  # for each part and class of host work: the 95% margin of its share
    approximate: bool = False
    phases_us: dict[str, float] = {}

    def avoidable_idle_us(self) -> float:
        """Device idle time that a faster host would remove."""
        return self.launch_us - self.queued_us + self.host_us


class Finding(Struct, kw_only=True):
    code: str
    basis: Basis = "observed"
    file: str | None = None
    line: int | None = None
    source: str | None = None
    library: str | None = None
    per_step: float | None = None
    cost_us: float | None = None
    message: str = ""
    fix: str = ""
    step_kind: str | None = None  # where steps differ, and only this kind has it
    cause: str | None = None  # which kind, where a code has several; docs/json.md lists them


class BlindSpot(Struct, kw_only=True):
    """Findings that could not be looked for, so that their absence proves nothing."""

    codes: list[str]
    reason: str


class Counts(Struct, kw_only=True):
    """Per step, over all of the run's devices."""

    launches: float = 0.0
    kernels: float = 0.0
    syncs: float = 0.0
    copies_to_device: float = 0.0
    copies_to_host: float = 0.0


class Transfer(Struct, kw_only=True):
    """One line's syncs or host-device copies of one kind."""

    kind: Literal["to host", "to device", "sync"]
    operator: str
    per_step: float
    bytes: float = 0.0
    blocks: bool = True  # the host waits for the device
    compiled: bool = False  # it happens inside a compiled graph
    file: str | None = None
    line: int | None = None
    source: str | None = None


class Prediction(Struct, kw_only=True):
    change: str
    step_us: float
    range_us: tuple[float, float]
    gain_us: float = 0.0
    advice: str = ""
    assumes: str = ""
    file: str | None = None
    line: int | None = None

    def is_worthwhile(self) -> bool:
        return self.gain_us >= SAME_WITHIN * (self.step_us + self.gain_us)


class Row(Struct, kw_only=True):
    """A kernel, operator, module or source line, for one step."""

    name: str
    count: float
    kernel_us: float
    host_us: float | None = None
    launches: float | None = None


class RangeRow(Parts, kw_only=True):
    """A named range, summed over its occurrences."""

    name: str
    count: int


class Gap(Struct, kw_only=True):
    step: int
    duration_us: float
    cause: str
    doing: str
    before: str | None = None


class GraphRegion(Struct, kw_only=True):
    region: str
    calls: dict[str, int]  # by state, over the whole run
    steady_calls: dict[str, int]
    miss_reasons: list[str] = []


class CudaGraphs(Struct, kw_only=True):
    launches: float = 0.0
    kernel_share: float | None = None  # null where nsys recorded whole graphs
    time_share: float | None = None
    recordings: int = 0
    hit_rate: float | None = None
    regions: list[GraphRegion] = []


class Outputs(Struct, kw_only=True):
    status: Literal["baseline", "match", "mismatch", "not comparable"]
    detail: str = ""
    max_abs_error: float | None = None
    relative_error: float | None = None
    tolerance: float | None = None


class Lane(Struct):
    name: str
    spans: list[tuple[float, float, int, int]]  # start µs, duration µs, label index, class index


class StepTimeline(Struct, kw_only=True):
    """One typical step, ready to draw."""

    wall_us: float
    lanes: list[Lane]
    labels: list[str]
    classes: list[str]
    thinned: int = 0


Picture = StepTimeline  # its name in the first release


class StepKind(Struct, kw_only=True):
    """Steps that do the same work, where a run has several kinds."""

    name: str
    count: int
    wall_us: float  # of one
    share: float  # of all the steps' time
    timing: Timing | None = None
    traced: Traced | None = None
    step: Step | None = None
    bound: str | None = None
    findings: list[Finding] = []
    magnitudes: dict[str, float] = {}
    kernels: list[Row] = []


class Run(Struct, kw_only=True):
    name: str
    status: Status = "ok"
    error: str | None = None
    device: str | None = None
    on_gpu: bool = False  # on any accelerator
    accelerator: str | None = None  # cuda, xpu, mtia or mps; cuda includes ROCm
    simulated: bool = False  # no kernel ran, so times are the host's alone
    backend: str | None = None
    fixes: list[str] = []  # applied by --try-fixes
    options: dict[str, Setting] = {}
    rank: int | None = None
    world_size: int | None = None
    is_compiled: bool = False
    side: Literal["baseline", "candidate"] | None = None  # in `diag compare`
    trace: str | None = None  # relative to the run folder where it lies inside it
    timing: Timing | None = None
    traced: Traced | None = None
    step: Step | None = None
    bound: str | None = None
    step_kinds: list[StepKind] = []
    step_kind: str | None = None  # which of those the figures here describe; None for all of them together
    findings: list[Finding] = []
    magnitudes: dict[str, float] = {}  # how much there is of each fault that has a threshold, over it or not
    blind_spots: list[BlindSpot] = []
    predictions: list[Prediction] = []
    floor_us: float | None = None
    replayed_us: float | None = None  # the step as the dependency model replays it, unchanged
    prediction_note: str | None = None
    kernels: list[Row] = []
    operators: list[Row] = []
    modules: list[Row] = []
    lines: list[Row] = []
    ranges: list[RangeRow] = []
    gaps: list[Gap] = []
    counts: Counts | None = None
    transfers: list[Transfer] = []
    guards: str | None = None  # what the guard time consists of
    cuda_graphs: CudaGraphs | None = None
    outputs: Outputs | None = None
    peak_memory_bytes: int | None = None
    fits: bool | None = None  # in the simulated GPU's memory
    metrics: dict[str, float] = {}
    components_us: dict[str, float] = {}
    environment: dict[str, str] = {}
    repairs: list[str] = []
    warnings: list[str] = []  # shown before everything else
    notes: list[str] = []
    picture: StepTimeline | None = None  # saved beside the JSON document, not in it

    def time_us(self) -> float | None:
        """The best figure for one step: unprofiled where there is one."""
        if self.timing:
            return self.timing.median_us
        return self.step.wall_us if self.step else None

    def samples_us(self) -> list[float]:
        """The measurements behind time_us()."""
        return self.timing.rounds_us if self.timing else self.traced.typical_us if self.traced else []

    def of_kind(self, kind: StepKind) -> "Run":
        """One kind of step, as a run of its own."""
        own = {name: getattr(kind, name) for name in ("timing", "traced", "step", "bound", "magnitudes", "kernels")}
        if kind.name != self.step_kind:
            own |= {"operators": [], "modules": [], "transfers": []}
        return replace(self, name=f"{self.name} {kind.name}", step_kind=kind.name, findings=list(kind.findings), **own)

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings)


class Cause(Struct, kw_only=True):
    name: str
    delta_us: float
    margin_us: float | None = None  # 95%
    detail: str = ""


class Change(Struct, kw_only=True):
    """A kernel, operator or module on both sides of a comparison."""

    name: str
    kind: Literal["added", "removed", "slower", "faster", "same"]
    baseline_us: float
    candidate_us: float
    baseline_count: float
    candidate_count: float


class Comparison(Struct, kw_only=True):
    baseline: str
    candidate: str
    speedup: float | None  # None where a side is simulated
    verdict: Verdict
    conclusive: bool = True  # False where the data cannot tell
    unlike: str | None = None  # why the two windows cannot be compared, and what to pass
    simulated: bool = False  # the times are the host's alone
    delta_us: float
    baseline_us: float
    candidate_us: float
    ci_us: tuple[float, float] | None = None
    causes: list[Cause] = []
    view: str = "device"
    summary: str = ""
    kernels: list[Change] = []
    operators: list[Change] = []
    modules: list[Change] = []
    new_findings: list[Finding] = []
    gone_findings: list[Finding] = []
    warnings: list[str] = []


class CountChange(Struct, kw_only=True):
    """Launches, syncs or peak memory on both sides of `diag compare`. None where a side lacks the figure."""

    baseline: str
    candidate: str
    measure: Literal["launches", "syncs", "memory"]
    before: float | None
    after: float | None


class Trial(Struct, kw_only=True):
    change: str
    run: str
    predicted_us: float | None = None
    measured_us: float | None = None
    baseline_us: float | None = None
    outputs_match: bool | None = None
    finding_gone: bool | None = None
    verdict: str = ""
    recommended: bool = False
    caveat: str | None = None
    error: str | None = None


class Recommendation(Struct, kw_only=True):
    run: str
    changes: list[str]
    baseline_us: float
    measured_us: float
    code: str
    caveats: list[str] = []


class Cell(Struct, kw_only=True):
    batch_size: int | None
    seq_len: int | None
    dtype: str | None
    backend: str
    status: Status
    error: str | None = None
    step_us: float | None = None
    samples_per_s: float | None = None
    peak_memory_bytes: int | None = None
    speedup: float | None = None
    verdict: Verdict | None = None
    parts: Parts | None = None
    bound: str | None = None
    problem: str | None = None
    metrics: dict[str, float] = {}
    folder: str | None = None
    simulated: bool = False
    counts: Counts | None = None
    fits: bool | None = None


class Curve(Struct, kw_only=True):
    """One backend's time against batch size."""

    backend: str
    seq_len: int | None
    dtype: str | None
    floor_us: float | None
    floor_from: str
    kernel_bound_from: int | None


class Crossing(Struct, kw_only=True):
    seq_len: int | None
    dtype: str | None
    between: tuple[int, int]
    faster_before: str
    faster_after: str


class Sweep(Struct, kw_only=True):
    cells: list[Cell]
    curves: list[Curve] = []
    crossings: list[Crossing] = []


class Results(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    diag_version: str = ""
    command: str = ""
    command_line: list[str] = []  # empty for a call of the Python API
    target: str = ""
    created: str = ""
    folder: str | None = None
    interrupted: bool = False
    runs: list[Run]
    comparisons: list[Comparison] = []
    count_changes: list[CountChange] = []
    trials: list[Trial] = []
    tried_fixes: bool = False
    recommendation: Recommendation | None = None
    sweep: Sweep | None = None
    script_status: int | None = None
    warnings: list[str] = []  # about the runs together
    notes: list[str] = []

    # The reports depend on these records, so they are looked up only when one is asked to show itself.
    def __str__(self) -> str:
        return import_module("diag.report.terminal").as_text(self)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return import_module("diag.report.page").notebook_frame(self)
