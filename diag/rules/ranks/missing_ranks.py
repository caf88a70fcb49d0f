from itertools import groupby

from diag.results import Finding, Run
from diag.rules import needs
from diag.rules.rule import Blind, Role, Rule

RULE = Rule(
    code="missing-ranks",
    meaning="Some ranks of the job have no trace here, and the rank that the others wait for may be one of them.",
    evidence="The world size that the traces record is larger than the number of ranks that diag could read.",
    fix="Add the other ranks' traces. If only some ranks run the profiler, turn it on for all of them.",
    role=Role.REMARK,
    needs=(needs.other_runs,),
)


def missing_ranks(runs: list[Run]) -> Finding | None:
    world = max((run.world_size or 0 for run in runs), default=0)
    if not world:
        raise Blind("the traces do not record the world size")
    present = {run.rank for run in runs if run.step}
    absent = [rank for rank in range(min(world, 2**20)) if rank not in present]
    if not absent:
        return None
    which = f"rank {absent[0]}" if len(absent) == 1 else f"ranks {_in_spans(absent)}"
    return RULE.finding(f"The job has {world} ranks, and there is no trace of {which}.")


def _in_spans(ranks: list[int]) -> str:
    spans = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{span[0]} to {span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans)
