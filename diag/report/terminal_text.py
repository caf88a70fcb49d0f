"""Paragraphs and tables as lines of a given width."""

import re
import textwrap

from rich.cells import cell_len
from rich.text import Text

from diag.report.blocks import Bar, Table
from diag.units import for_log

_NARROWEST_FLOW = 30  # a column that wraps in less is unreadable
_WIDEST_BAR, _NARROWEST_BAR = 30, 10
_BAR = {"kernel": ("█", "blue"), "communication": ("▓", "magenta"), "copies": ("▚", "cyan")}
_BAR |= {"launch": ("▒", "yellow"), "host": ("░", "red"), "unknown": ("·", "")}
_NUMBER_AND_UNIT = re.compile(r"(\d) (µs|ms|s|[KMG]B)\b")


def line_of(text: str, style: str = "") -> Text:
    return Text(for_log(text.replace("\n", " ").replace("\t", " ")).rstrip(), style)


def wrapped(text: str, width: int, first: str = "", indent: str = "", style: str = "") -> list[Text]:
    lines = []
    for paragraph in text.splitlines():
        paragraph = _NUMBER_AND_UNIT.sub("\\1\u00a0\\2", paragraph)  # so that no line break parts them
        own = textwrap.wrap(paragraph, width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
        lines += [line_of(line.replace("\u00a0", " "), style) for line in own]
        first = indent
    return lines


def table_lines(table: Table, width: int) -> list[list[Text]]:
    """The lines of the header, and of each row."""
    names = [f"{name} {_BAR[name][0]}" if table.bars and name in _BAR else name for name in table.header]
    shown = [row for row in table.rows if not row[0].is_member][: table.terminal_rows]
    rows = [[table.title or names[0], *names[1:]], *([cell.text for cell in row] for row in shown)]
    flows = [row.pop() for row in rows] if table.header[-1] == table.flowing_column else [""] * len(rows)
    is_left = [name in table.text_columns for name in table.header[: len(rows[0])]]
    indent = "  " if table.title else ""
    widths, space = _columns(rows, is_left, width - len(indent), min(max(map(len, flows)), _NARROWEST_FLOW))
    lines = []
    for number, (row, flow) in enumerate(zip(rows, flows, strict=True)):
        text, style = indent + space.join(map(_fit, row, widths, is_left)), "" if number else "dim"
        room = width - cell_len(text) - 2
        if flow and room >= min(len(flow), _NARROWEST_FLOW):
            lines.append(wrapped(flow, width, f"{text}  ", " " * (cell_len(text) + 2), style))
            continue
        line = line_of(text, style)
        if number and table.bars and room >= _NARROWEST_BAR:
            line.pad_right(cell_len(text) + 2 - line.cell_len)
            line += _bar(table.bars[number - 1], min(room, _WIDEST_BAR))
        lines.append([line, *wrapped(flow, width, "    ", "    ", style)])
    return lines


def _columns(rows: list[list[str]], is_left: list[bool], width: int, spare: int) -> tuple[list[int], str]:
    """Each column's width, and the space between them. The widest columns of text give way."""
    widths = [max(cell_len(row[i]) for row in rows) for i in range(len(is_left))]
    texts = [i for i, left in enumerate(is_left) if left]
    tightest = sum(min(own, 30) if left else own for own, left in zip(widths, is_left, strict=True))
    space = "  " if tightest + 2 * (len(widths) - 1) + spare <= width else " "
    for _ in range(sum(widths) + len(space) * (len(widths) - 1) - width):
        widest = max(texts or [0], key=widths.__getitem__)
        widths[widest] -= widths[widest] > 10
    return widths, space


def _fit(text: str, width: int, left: bool) -> str:
    if cell_len(text) > width:
        text = text[: width // 2] + "…" + text[-(width - width // 2 - 1) :]  # names often differ only at one end
    padding = " " * (width - cell_len(text))
    return text + padding if left else padding + text


def _bar(pieces: list[Bar], width: int) -> Text:
    bar = Text()
    for piece in pieces:
        length = round((piece.left + piece.width) * width / 100) - round(piece.left * width / 100)
        bar.append(_BAR[piece.label][0] * length, _BAR[piece.label][1])
    return bar
