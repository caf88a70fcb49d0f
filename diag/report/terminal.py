"""The terminal report: the answer on one screen, and with --verbose the evidence. It reads well without colour."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from diag import store
from diag.report.blocks import (
    Alert,
    Answer,
    Block,
    Code,
    Facts,
    FindingCard,
    Heading,
    Medium,
    Paragraph,
    Priority,
    Table,
)
from diag.report.outline import answer_for, evidence_for
from diag.report.terminal_text import line_of, table_lines, wrapped
from diag.results import Results
from diag.units import listed, plural, shorten

WIDTH, MAX_LINES = 100, 30
_NARROWEST = 40
_ESSENTIAL_ROWS = 5  # of a table, after its header
_TONES = {"plain": ("", ""), "aside": ("", "dim"), "note": ("Note: ", "dim"), "item": ("- ", "")}
_ASCII = str.maketrans("█▓▚▒░µ…·±", "#%=+-u~.~")


@dataclass
class _Piece:
    """Lines that stay or go together."""

    section: int
    lines: list[Text]
    priority: Priority
    is_lead: bool  # of its block, whose other pieces mean nothing without it
    noun: str = ""  # for counting it where it is left out


def show(results: Results, verbose: bool) -> None:
    console = Console(highlight=False)
    is_known = console.is_terminal or "COLUMNS" in os.environ
    _print(console, results, max(min(console.width, WIDTH), _NARROWEST) if is_known else WIDTH, verbose)


def as_text(results: Results, verbose: bool = False) -> str:
    text = io.StringIO()
    _print(Console(file=text, color_system=None, force_jupyter=False), results, WIDTH, verbose)
    return text.getvalue()


def _print(console: Console, results: Results, width: int, verbose: bool) -> None:
    sections = answer_for(results, Medium.TERMINAL) + (evidence_for(results, Medium.TERMINAL) if verbose else [])
    pieces = _pieces(sections, width)
    # The choice is made at one width, so that a narrow terminal says the same in more lines.
    at_full_width = pieces if width == WIDTH else _pieces(sections, WIDTH)
    is_kept = [True] * len(pieces) if verbose or results.sweep else _fitting(at_full_width)
    lines = _joined([piece for piece, kept in zip(pieces, is_kept, strict=True) if kept])
    lines += _last_line(results, list(_left_out(pieces, is_kept)), width, verbose)
    for line in lines if console.options.ascii_only else ():
        line.plain = line.plain.translate(_ASCII)
    console.print(Text("\n").join(lines), soft_wrap=True)


def _fitting(pieces: list[_Piece]) -> list[bool]:
    """Takes the pieces from the highest priority down, each if it still fits. Two lines are kept for the last one."""
    is_kept, leads = [False] * len(pieces), [position for position, piece in enumerate(pieces) if piece.is_lead]
    for position in sorted(range(len(pieces)), key=lambda position: -pieces[position].priority):
        if not is_kept[lead := max(own for own in leads if own <= position)] and lead != position:
            continue
        is_kept[position] = True
        chosen = [piece for piece, kept in zip(pieces, is_kept, strict=True) if kept]
        is_kept[position] = position == 0 or len(_joined(chosen)) <= MAX_LINES - 2
    return is_kept


def _left_out(pieces: list[_Piece], is_kept: list[bool]) -> Iterator[str]:
    """Rows count only where their table is shown."""
    has_lead = True
    for piece, kept in zip(pieces, is_kept, strict=True):
        has_lead = kept if piece.is_lead else has_lead
        if piece.noun and not kept and (piece.is_lead or has_lead):
            yield piece.noun


def _joined(pieces: list[_Piece]) -> list[Text]:
    lines: list[Text] = []
    for before, piece in zip([None, *pieces], pieces, strict=False):
        lines += [Text()] * bool(before and before.section != piece.section and lines[-1].plain) + piece.lines
    return lines


def _last_line(results: Results, left_out: list[str], width: int, verbose: bool) -> list[Text]:
    counts = [plural(left_out.count(noun), f"more {noun}") for noun in dict.fromkeys(left_out)]
    details = ["each configuration's limits and findings"] if results.sweep else [*counts, "the tables"]
    hint = "" if verbose else f"--verbose prints {listed(details)}."
    devices = dict.fromkeys(run.device for run in results.runs if run.device)
    if len(with_device := f"Device: {listed(list(devices))}. {hint}") <= WIDTH and devices:
        hint = with_device
    page = f"Report: {results.folder}/{store.REPORT_PAGE}" if results.folder else ""
    return [*wrapped(hint, width, style="dim"), *([line_of(page)] if page else [])]


def _pieces(sections: list[list[Block]], width: int) -> list[_Piece]:
    return [
        _Piece(number, lines, min(priority, block.priority), not part, noun)
        for number, section in enumerate(sections)
        for position, block in enumerate(section)
        for part, (lines, priority, noun) in enumerate(_parts(block, width, is_first=not position))
    ]


def _parts(block: Block, width: int, is_first: bool) -> Iterator[tuple[list[Text], Priority, str]]:
    gap = [] if is_first else [Text()]
    match block:
        case Answer(claim, more):
            yield wrapped(f"{claim} {more}".strip(), width, style="bold"), Priority.ESSENTIAL, ""
        case Alert(text, advice):
            first, *rest = text.splitlines() or [""]
            yield wrapped(first, width, "! ", "  ", "yellow"), Priority.WARNING, "warning"
            for line in (*rest, *filter(None, [advice])):
                priority = Priority.USEFUL if line is advice else Priority.IMPORTANT
                yield wrapped(line, width, "  ", "  ", "yellow"), priority, ""
        case Heading(text):
            yield gap + wrapped(text, width, style="bold underline"), Priority.ESSENTIAL, ""
        case Paragraph(text, tone):
            lead, style = _TONES[tone]
            yield wrapped(text, width, lead, " " * len(lead), style), Priority.ESSENTIAL, "note" * (tone == "note")
        case Code(text):
            yield [line_of(line, "cyan") for line in text.splitlines()], Priority.ESSENTIAL, ""
        case Facts(pairs):
            label_width = max((len(label) for label, _ in pairs), default=0)
            for label, value in pairs:
                yield wrapped(value, width, f"  {label:{label_width}}  ", " " * (label_width + 4)), block.priority, ""
        case Table():
            rows = table_lines(block, width)
            first_rows = [line for row in rows[: 1 + _ESSENTIAL_ROWS] for line in row]
            yield gap * bool(block.title) + first_rows, Priority.OVERVIEW, ""
            yield from ((row, Priority.USEFUL, "table row") for row in rows[1 + _ESSENTIAL_ROWS :])
        case FindingCard():
            yield from _finding(block, width, gap)


def _finding(card: FindingCard, width: int, gap: list[Text]) -> Iterator[tuple[list[Text], Priority, str]]:
    finding, indent = card.finding, "   "
    about = (f"{card.number}. {finding.code}" if card.number else finding.code, card.runs, card.place, card.facts)
    head = "   ".join(filter(None, about))
    # The first finding is the answer. Of the others, the place, cost and fix come before the explanation.
    detail = Priority.ESSENTIAL if card.number == 1 else Priority.FINDING_DETAIL
    yield (
        gap + ([line_of(head, "bold")] if cell_len(head) <= width else wrapped(head, width, "", indent, "bold")),
        Priority.ESSENTIAL,
        "",
    )
    if finding.source:
        yield [line_of(shorten(f"{indent}  {finding.source}", width), "cyan")], min(detail, Priority.IMPORTANT), ""
    yield wrapped(finding.library or "", width, f"{indent}In ", indent, "dim"), Priority.USEFUL, ""
    yield wrapped(card.callers, width, f"{indent}Called from ", indent, "dim"), Priority.USEFUL, ""
    yield wrapped(finding.message, width, indent, indent), detail, ""
    yield wrapped(finding.fix, width, f"{indent}Fix: ", indent), Priority.ESSENTIAL, ""
    yield wrapped(card.expected, width, indent, indent, "green"), Priority.ESSENTIAL, ""
