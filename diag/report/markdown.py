"""A short report for pasting into an issue."""

import re

from diag.report.blocks import Alert, Answer, Block, Code, Facts, FindingCard, Heading, Medium, Paragraph, Table
from diag.report.outline import answer_for, evidence_for
from diag.results import Results
from diag.units import printable

_SPECIAL = re.compile(r"[\\`*_\[\]|~#!$]")


def as_text(text: str) -> str:
    """Names from traces and source stay text: no markup, links, mentions or HTML."""
    flat = " ".join(printable(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _SPECIAL.sub(r"\\\g<0>", flat).replace("@", "@\u200b").replace("://", ":\u200b//")


def _fenced(code: str, indent: str = "") -> list[str]:
    fence = "`" * max(3, max(map(len, re.findall("`+", code)), default=0) + 1)
    return [indent + line for line in (f"{fence}python", *printable(code).splitlines(), fence)]


def as_markdown(results: Results) -> str:
    sections = answer_for(results, Medium.MARKDOWN) + evidence_for(results, Medium.MARKDOWN)
    paragraphs = [_lines(block) for section in sections for block in section]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _lines(block: Block) -> list[str]:
    match block:
        case Alert(text, advice):
            return [f"> {as_text(f'{text} {advice}')}"]
        case Answer(claim, more):
            return [f"**{as_text(claim)}** {as_text(more)}".strip()]
        case Heading(text):
            return [f"### {as_text(text)}"]
        case Paragraph(text, tone):
            return [{"note": "- Note: ", "item": "- "}.get(tone, "") + as_text(text)]
        case Code(text):
            return _fenced(text)
        case Facts(pairs):
            return [f"- {as_text(label)}: {as_text(value)}" for label, value in pairs]
        case Table(header, rows):
            texts = [
                list(map(as_text, header)),
                ["---"] * len(header),
                *([as_text(c.text) for c in row] for row in rows),
            ]
            return [f"| {' | '.join(row)} |" for row in texts]
        case FindingCard():
            return _finding(block)
    return []


def _finding(card: FindingCard) -> list[str]:
    finding, marker = card.finding, f"{card.number}. " if card.number else "- "
    about, indent = ", ".join(filter(None, (card.runs, card.place, card.facts))), " " * len(marker)
    lead = f"{marker}**{as_text(finding.code)}**" + (f" ({as_text(about)})" if about else "")
    source = _fenced(finding.source, indent) if finding.source else []
    return [f"{lead}: {as_text(finding.message)}", *source, indent + as_text(f"Fix: {finding.fix} {card.expected}")]
