"""What a report holds, in order. A section is a function from results to blocks, written once for every medium."""

from collections.abc import Callable, Iterator

from diag.report.blocks import Block, Medium, Table
from diag.report.sections import alerts, answer, changes, details, findings, footer, overview, roofline, sweep, trials
from diag.results import Results

Section = Callable[[Results], Iterator[Block]]

# A terminal is read from its end, so the findings come last there. A page is read from its top.
SECTIONS: list[tuple[Section, Medium]] = [
    (alerts.alerts, Medium.ALL),
    (answer.answer, Medium.ALL),
    (answer.first_steps, Medium.PAGE),
    (roofline.summaries, Medium.ALL),
    (changes.counts, Medium.ALL),
    (answer.blind_spots, Medium.TEXT),
    (overview.overview, Medium.ALL),
    (overview.waterfalls, Medium.PAGE),
    (overview.timelines, Medium.PAGE),
    (details.in_brief, Medium.TERMINAL),
    (findings.findings, Medium.ALL),
    (answer.blind_spots, Medium.PAGE),
    (trials.trials, Medium.ALL),
    (changes.kernels, Medium.PAGE),
    (details.in_full, Medium.PAGE),
    (overview.distributions, Medium.PAGE),
    (footer.footer, Medium.ALL),
]
SWEEP_SECTIONS: list[tuple[Section, Medium]] = [
    (alerts.alerts, Medium.ALL),
    (sweep.sweep, Medium.ALL),
    (overview.bars, Medium.PAGE),
    (findings.findings, Medium.PAGE),
    (footer.footer, Medium.ALL),
]


def sections_for(results: Results, medium: Medium) -> list[list[Block]]:
    """Each section that has something to say in this medium."""
    wanted = [section for section, media in (SWEEP_SECTIONS if results.sweep else SECTIONS) if medium in media]
    made = ([block for block in section(results) if _is_shown(block, medium)] for section in wanted)
    return [blocks for blocks in made if blocks]


def _is_shown(block: Block, medium: Medium) -> bool:
    return medium in block.media and not (isinstance(block, Table) and not block.rows)
