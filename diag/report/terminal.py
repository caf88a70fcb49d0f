"""The terminal report: the answer, then the evidence, then what to do. It reads well at 80 columns, without colour."""

import io
import re
import textwrap

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from diag import store
from diag.report.blocks import Alert, Answer, Block, Code, Facts, Figure, FindingCard, Heading, Medium, Paragraph, Table
from diag.report.charts import Bar
from diag.report.sections import sections_for
from diag.results import Results, Run
from diag.units import for_log, shorten

MAX_WIDTH = 110
_NARROWEST_FLOW = 30  # a column that wraps in less is unreadable
_TONES = {"plain": ("", ""), "aside": ("", "dim"), "note": ("Note: ", "dim"), "outlook": ("> ", "green")}
_BAR = {"kernel": ("█", "blue"), "communication": ("▓", "magenta"), "memory": ("▚", "cyan")}
_BAR |= {"launch": ("▒", "yellow"), "host": ("░", "red"), "unknown": ("·", "")}
_NUMBER_AND_UNIT = re.compile(r"(\d) (µs|ms|s|[KMG]B)\b")
_ASCII = str.maketrans("█▓▚▒░µ…·", "#%=+-u~.")


def show(results: Results) -> None:
    _Report(Console(highlight=False), results).print()


def as_text(results: Results) -> str:
    text = io.StringIO()
    _Report(Console(file=text, width=80, color_system=None, force_jupyter=False), results).print()
    return text.getvalue()


class _Report:
    def __init__(self, console: Console, results: Results) -> None:
        self.console, self.results = console, results
        self.width = max(min(console.width, MAX_WIDTH), 40)
        self.lines: list[Text] = []

    def print(self) -> None:
        for section in sections_for(self.results, Medium.TERMINAL):
            self.gap()
            for block in section:
                self.block(block)
        if self.results.folder:
            self.raw(f"Report: {self.results.folder}/{store.REPORT_PAGE}")
        self.console.print(Text("\n").join(self.lines), soft_wrap=True)

    def block(self, block: Block) -> None:
        match block:
            case Alert(text):
                self.say(text, "! ", "  ", "bold yellow")
            case Answer():
                self.gap()
                self.say(block.sentence(), indent="  ", style="bold")
            case Heading(text):
                self.gap()
                self.say(text, style="bold underline")
            case Paragraph(text, tone, indented):
                lead, style = _TONES[tone]
                lead = "  " if indented else lead
                self.say(text, lead, " " * (len(lead) or 2), style)
            case Code(text):
                self.gap()
                for line in text.splitlines():
                    self.raw(line, "cyan")
            case Facts(pairs):
                for label, value in pairs:
                    lead = f"  {label:{max(len(label) for label, _ in pairs)}}  "
                    self.say(value, lead, " " * len(lead))
            case Table():
                self.table(block)
            case FindingCard():
                self.finding(block)
            case Figure("bars", (parts, drawn)):
                self.bars(parts, drawn)

    def raw(self, text: str, style: str = "") -> None:
        self.lines.append(Text(self._safe(text).rstrip(), style))

    def _safe(self, text: str) -> str:
        text = for_log(text.replace("\n", " ").replace("\t", " "))
        return text.translate(_ASCII) if self.console.options.ascii_only else text

    def say(self, text: str, first: str = "", indent: str = "", style: str = "") -> None:
        for paragraph in text.splitlines():
            paragraph = _NUMBER_AND_UNIT.sub("\\1\u00a0\\2", paragraph)  # so that no line break parts them
            for line in textwrap.wrap(
                paragraph, self.width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False
            ):
                self.raw(line.replace("\u00a0", " "), style)
            first = indent

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.raw("")

    def table(self, table: Table) -> None:
        header = [table.title or table.header[0], *table.header[1:]]
        rows = [[cell.text for cell in row] for row in table.rows[: table.terminal_rows]]
        rows = [header, *rows] if table.shows_header else rows
        flows = [row.pop() for row in rows] if table.header[-1] == table.flowing_column else [""] * len(rows)
        is_left = [name in table.text_columns for name in table.header[: len(rows[0])]]
        indent = "  " if table.title or not table.shows_header else ""
        widths, space = self._columns(rows, is_left, len(indent), min(max(map(len, flows)), _NARROWEST_FLOW))
        for row, flow in zip(rows, flows, strict=True):
            line = indent + space.join(map(_fit, row, widths, is_left))
            style = "dim" if row is header else ""
            if flow and self.width - cell_len(line) - 2 >= min(len(flow), _NARROWEST_FLOW):
                self.say(flow, f"{line}  ", " " * (cell_len(line) + 2), style)
                continue
            self.raw(line, style)
            if flow:
                self.say(flow, "    ", "    ", style)

    def _columns(self, rows: list[list[str]], is_left: list[bool], indent: int, spare: int) -> tuple[list[int], str]:
        """Each column's width, and the space between them. The widest column of text gives way."""
        widths = [max(cell_len(row[i]) for row in rows) for i in range(len(is_left))]
        widest = max(range(len(widths)), key=lambda i: (is_left[i], widths[i]))
        tightest = sum(widths) - max(widths[widest] - 30, 0) + 2 * (len(widths) - 1) + indent
        space = "  " if tightest + spare <= self.width else " "
        over = sum(widths) + len(space) * (len(widths) - 1) + indent - self.width
        widths[widest] = max(widths[widest] - max(over, 0), min(widths[widest], 14))
        return widths, space

    def bars(self, parts: list[str], drawn: list[tuple[Run, list[Bar]]]) -> None:
        self.gap()
        name_width = min(max(cell_len(run.name) for run, _ in drawn), 30)
        per_percent = (self.width - name_width - 2) / 100
        for run, pieces in drawn:
            line = Text(self._safe(_fit(run.name, name_width, True)) + "  ")
            for piece in pieces:
                length = round((piece.left + piece.width) * per_percent) - round(piece.left * per_percent)
                line.append(self._safe(_BAR[piece.kind][0]) * length, _BAR[piece.kind][1])
            self.lines.append(line)
        self.raw(" " * (name_width + 2) + "  ".join(f"{_BAR[part][0]} {part}" for part in parts), "dim")
        self.gap()

    def finding(self, card: FindingCard) -> None:
        finding = card.finding
        head = "  ".join(filter(None, (finding.code, card.place, card.facts)))
        if cell_len(head) <= self.width:
            self.raw(head, "bold")
        else:
            self.raw(f"{finding.code}  {card.place}", "bold")
            self.say(card.facts, "  ", "  ")
        if finding.source:
            self.raw(shorten(f"  {finding.line} | {finding.source}", self.width), "cyan")
        if finding.library:
            self.say(finding.library, "  in ", "     ", "dim")
        if card.callers:
            self.say(card.callers, "  called from ", "     ", "dim")
        self.say(finding.message, "  ", "  ")
        self.say(finding.fix, "  Fix: ", "       ")
        self.gap()


def _fit(text: str, width: int, left: bool) -> str:
    if cell_len(text) > width:
        text = text[: width // 2] + "…" + text[-(width - width // 2 - 1) :]  # names often differ only at one end
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text
