from diag.evidence import GuardChange, Location, Phase, SignalKind, StartUpLog
from diag.results import CompiledFunction, Finding
from diag.rules import needs
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import duration, plural

RULE = Rule(
    code="slow-start",
    topic="a slow start",
    meaning="Compiling makes the job slow to start, and much of that time can be avoided.",
    evidence="By torch's own timers, compiling takes over 5 seconds before the steady steps. And the compile cache is "
    "off or bypassed, or new shapes cause a quarter of that time, or a model of at least four equal blocks is compiled "
    "as a whole, or a script's cache was empty and lies among the machine's temporary files.",
    fix="Compile the repeated block once, keep the cache, remove what bypasses it, or mark a shape dynamic.",
    needs=(needs.start_up,),
)
LEAST_US = 5e6
RECOMPILE_SHARE = 0.25
LEAST_BLOCKS, BLOCKS_SHARE = 4, 0.5  # of the parameters
_KEEP_CACHE = (
    "A new container or cluster node compiles everything again, because the cache is among the temporary files. Set "
    "TORCHINDUCTOR_CACHE_DIR to a folder that outlives the job."
)
_TURN_ON = (
    "Turn the cache on: unset TORCHINDUCTOR_FORCE_DISABLE_CACHES and TORCHINDUCTOR_FX_GRAPH_CACHE, or the settings "
    "force_disable_caches and fx_graph_cache. The next run but one then skips most of the compiling."
)
_CUSTOM_PASS = (
    "Make the pass a subclass of torch._inductor.custom_graph_pass.CustomGraphPass, with a uuid() that changes when "
    "the pass does. Its graphs can then be cached."
)
_REMOVE_BYPASS = "Remove what torch names here, or move it out of the compiled function. Its graphs can then be cached."


def find(data: RunData) -> Verdicts:
    log, start_up = data.evidence.start_up, data.run.start_up
    if not (log and start_up) or (compiling_us := sum(function.total_us for function in log.functions)) < LEAST_US:
        return
    lead = f"Compiling takes {duration(compiling_us)} of the {duration(start_up.total_us)} before the steady steps."
    is_the_users_cache = data.evidence.is_script and not data.run.simulated  # diag may turn off or move another
    loses_cache = is_the_users_cache and log.cache_is_temporary and _missing(log, "empty") is not None
    found = _uncached(log, is_the_users_cache) or _new_shapes(data, compiling_us) or _whole_model(log)
    if found and loses_cache and found.cause != "cache-bypassed":
        found.fix += " Also move the cache out of the temporary folder, with TORCHINDUCTOR_CACHE_DIR."
    if not found and loses_cache:
        found = _finding("The compile cache was empty.", log.functions[0], _KEEP_CACHE, "cache-empty")
    if found:
        found.message, found.once_us = f"{lead} {found.message}", found.once_us or compiling_us
        yield found


def _finding(message: str, function: CompiledFunction, fix: str, cause: str) -> Finding:
    return RULE.finding(message, Location(file=function.file, line=function.line), fix=fix, cause=cause)


def _missing(log: StartUpLog, reason: str) -> CompiledFunction | None:
    """The costliest function with that reason for a miss, if those take much of the time."""
    own = [function for function in log.functions if reason in function.cache_reasons]
    is_much = sum(each.total_us for each in own) > RECOMPILE_SHARE * sum(each.total_us for each in log.functions)
    return own[0] if is_much else None


def _uncached(log: StartUpLog, is_the_users_cache: bool) -> Finding | None:
    if function := _missing(log, "disabled"):
        message = "The compile cache is turned off, so every run pays that again."
        return _finding(message, function, _TURN_ON, "cache-disabled") if is_the_users_cache else None
    if function := _missing(log, "bypassed"):
        words = function.cache_reasons["bypassed"].rstrip(".") or "torch gave no reason"
        message = f"{function.name}() bypasses the compile cache, so every run compiles it again: {words}."
        return _finding(message, function, _CUSTOM_PASS if "custom pass" in words else _REMOVE_BYPASS, "cache-bypassed")
    return None


def _new_shapes(data: RunData, compiling_us: float) -> Finding | None:
    recompiles = [
        signal
        for signal in data.signals(SignalKind.RECOMPILE)
        if signal.change == GuardChange.SHAPE and signal.phase in (Phase.SETUP, Phase.WARM_UP) and signal.took_us
    ]
    if (took_us := sum(signal.took_us or 0 for signal in recompiles)) < RECOMPILE_SHARE * compiling_us:
        return None
    first = recompiles[0]
    found = RULE.finding(
        f"{duration(took_us)} of it goes to {plural(len(recompiles), 'recompile')} of {first.subject}(): {first.text}.",
        first.at,
        fix="Call torch._dynamo.mark_dynamic(tensor, dimension) on that input before the first call, and do not pass "
        "dynamic=False. It then compiles once for all sizes.",
        cause="dynamic-shape",
    )
    found.once_us = took_us
    return found


def _whole_model(log: StartUpLog) -> Finding | None:
    block, function = log.repeated_block, log.functions[0]
    if not (block and block.count >= LEAST_BLOCKS and block.share >= BLOCKS_SHARE) or not function.cache_misses:
        return None
    blocks = ".".join(filter(None, ("model", block.container)))
    # Dynamo skips torch's own layers, so compile() on one of those would compile nothing.
    compiling = "block.forward = torch.compile(block.forward)" if block.is_torchs else "block.compile()"
    return _finding(
        f"The model is compiled as a whole, so each of its {block.count} {block.type} blocks is compiled separately.",
        function,
        f"Compile only the blocks, which share their code: `for block in {blocks}.children(): {compiling}`. "
        "Each block is then a separate call, which can make a short step much slower, so measure it again.",
        "repeated-block",
    )
