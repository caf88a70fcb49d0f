"""`host-bound` and `launch-bound` are symptoms. They give way to findings that name a cause, and to predictions."""

from msgspec.structs import replace

from diag.results import Finding, Run
from diag.rules.apply import ordered

_SYMPTOMS = ("host-bound", "launch-bound")
_CAUSES = (
    *("slow-line", "gc-pause", "debug-mode", "thread-oversubscription", "cpu-contention", "step-growth"),
    *("host-sync", "allocator-churn", "graph-break", "guard-overhead", "recompile", "recompile-limit"),
)
EXPLAINED_SHARE = 0.4


def with_fitting_advice(run: Run) -> list[Finding]:
    fitted = ordered(_fitted(finding, run) if finding.code in _SYMPTOMS else finding for finding in run.findings)
    is_explained = [finding.code in _SYMPTOMS and finding.cause == "explained" for finding in fitted]
    last_cause = max((n for n, finding in enumerate(fitted) if finding.code in _CAUSES), default=0)
    places = [max(n, last_cause + 0.5) if explained else n for n, explained in enumerate(is_explained)]
    return [finding for _, finding in sorted(zip(places, fitted, strict=True), key=lambda pair: pair[0])]


def _fitted(symptom: Finding, run: Run) -> Finding:
    causes = [finding for finding in run.findings if finding.code in _CAUSES]
    # A debugging mode slows everything, by an amount that one run cannot show.
    costs = [(symptom.cost_us if cause.code == "debug-mode" else cause.cost_us) or 0 for cause in causes]
    if run.has("slow-line") or (causes and sum(costs) > EXPLAINED_SHARE * (symptom.cost_us or 0)):
        main = causes[costs.index(max(costs))]
        return replace(symptom, fix=f"Fix {main.code} first, the largest cause that diag can name.", cause="explained")
    graphs = next((prediction for prediction in run.predictions if prediction.change == "cuda-graphs"), None)
    if graphs and not graphs.is_worthwhile():
        return replace(symptom, fix="CUDA graphs would gain nothing here. Shorten the host code in the longest gaps.")
    return symptom
