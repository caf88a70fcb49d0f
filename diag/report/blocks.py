"""The pieces that a report is made of. Their text is plain, and each medium escapes it."""

from dataclasses import dataclass, field
from enum import Flag, IntEnum, auto
from typing import Any, Literal

from diag.results import Finding
from diag.units import count, duration

NO_VALUE = "-"


class Medium(Flag):
    TERMINAL = auto()
    MARKDOWN = auto()
    PAGE = auto()
    TEXT = TERMINAL | MARKDOWN
    SCREENS = TERMINAL | PAGE
    ALL = TERMINAL | MARKDOWN | PAGE


class Priority(IntEnum):
    """Which parts of the answer get the terminal's one screen."""

    MINOR = 0
    USEFUL = 1
    IMPORTANT = 2
    FINDING_DETAIL = 3
    OVERVIEW = 4
    WARNING = 5
    ESSENTIAL = 6


@dataclass
class Block:
    media: Medium = field(default=Medium.ALL, kw_only=True)
    priority: Priority = field(default=Priority.ESSENTIAL, kw_only=True)


@dataclass
class Alert(Block):
    """What the reader must know before trusting a figure."""

    text: str
    advice: str = ""


@dataclass
class Answer(Block):
    claim: str
    more: str = ""


@dataclass
class Heading(Block):
    text: str
    run: str | None = None  # whose timeline the rows below lead to


@dataclass
class Paragraph(Block):
    text: str
    tone: Literal["plain", "aside", "note", "item"] = "plain"


@dataclass
class Code(Block):
    text: str


@dataclass
class Facts(Block):
    pairs: list[tuple[str, str]]


@dataclass
class FindingCard(Block):
    finding: Finding
    run: str
    place: str
    facts: str
    callers: str
    expected: str
    number: int | None = None  # among those that matter most
    runs: str = ""  # where a report has several: those that have it


@dataclass
class Figure(Block):
    """A drawing. `kind` names its macro in templates/figures.html."""

    kind: str
    data: Any
    media: Medium = field(default=Medium.PAGE, kw_only=True)


@dataclass
class Cell:
    text: str
    number: float | None = None  # what the page sorts by
    whole: str | None = None  # for a name that `text` shortens
    link: str | None = None  # a run folder below this one
    target: dict[str, object] | None = None  # what the row is in the page's timeline
    is_member: bool = False  # the row is one of those that an earlier row sums


@dataclass
class Bar:
    """In percent of its frame."""

    kind: str
    label: str
    left: float
    width: float
    text: str = ""
    detail: str = ""


@dataclass
class Table(Block):
    header: list[str]
    rows: list[list[Cell]]
    text_columns: tuple[str, ...] = ()  # aligned left, like the first column where none is named
    title: str = ""  # with one, the page folds the table away and sorts it, and the terminal heads its names with it
    is_open: bool = False
    is_sortable: bool = True
    terminal_rows: int | None = None
    flowing_column: str | None = None  # the last one, if it must wrap and never be shortened
    bars: list[list[Bar]] | None = None  # the terminal draws one beside each row
    key: str = ""  # the page says what the columns mean

    def __post_init__(self) -> None:
        """Leaves out the columns that say nothing."""
        kept = [i for i in range(len(self.header)) if any(row[i].text not in ("", NO_VALUE) for row in self.rows)]
        self.text_columns = self.text_columns or tuple(self.header[:1])
        self.header = [self.header[i] for i in kept]
        self.rows = [[row[i] for i in kept] for row in self.rows]


def time_cell(us: float | None, signed: bool = False) -> Cell:
    return Cell(duration(us, signed), us or 0)


def count_cell(value: float | None) -> Cell:
    return Cell(NO_VALUE if value is None else count(value), value or 0)
