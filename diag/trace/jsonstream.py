"""Cuts a Chrome-trace JSON stream into batches of events, in constant memory, and survives damage.

A piece is cut where one event seems to end. If it then decodes as an array the cut was right, because a cut inside
a string or a nested object cannot balance. Only a piece that fails is walked event by event.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from diag.errors import DiagError
from diag.trace.byte_stream import ByteStream

MAX_EVENT_BYTES = 16 * 1024**2
MAX_HEADER_NESTING = 100
MAX_DAMAGED_EVENTS = 1000  # beyond this, and with fewer good events than bad, the file is no trace
T = TypeVar("T")

# A string need not end, or else the search would start again at each escaped quote inside it.
_TOKEN = re.compile(rb'"[^"\\\n]*(?:\\.[^"\\\n]*)*("?)|[\[\]{}]')
_EVENTS_KEY = b'"traceEvents"'
_BETWEEN_EVENTS = re.compile(r'\}\s*,\s*(?=\{\s*")')
_END_OF_EVENTS = re.compile(r'\}\s*(?=\]\s*(?:,\s*"|\}\s*$|$))')
_NEXT_EVENT = re.compile(rb"\s*,\s*\{")
_SEPARATORS = re.compile(r"[\s,]*")
_STRING_VALUE = re.compile(r'(:\s*")(.{0,4096}?)("(?=[\s}]*,\s*"[\w .%/()-]+"\s*:|\s*\}[\s}]*$))', re.DOTALL)
_LENIENT = json.JSONDecoder(strict=False)
_NOT_A_TRACE = "it is not a trace (expected torch.profiler JSON with traceEvents, or an nsys report or export)"


class EventStream(Generic[T]):
    """Iterate for batches of events. Afterwards, `header` holds the other top-level keys."""

    def __init__(self, content: ByteStream, decode: Callable[[bytes], list[T]]) -> None:
        self.pieces = content.text()
        self.decode = decode
        self.header: dict[str, Any] = {}
        self.trailer = b""  # what follows the events
        self.truncated = False
        self.repaired = 0
        self.skipped = 0
        self._read = 0
        self._bare_list = False

    def __iter__(self) -> Iterator[list[T]]:
        buffer, at_end, retry_at = self._skip_header(), False, 0
        while True:
            piece = next(self.pieces, None)
            at_end = piece is None
            buffer += piece or b""
            if len(buffer) < retry_at and not at_end:
                continue
            batch, buffer = self._quick(buffer)
            closed = False
            if not batch or at_end:
                more, buffer, closed = self._careful(buffer, at_end)
                batch += more
            self._read, has_events = self._read + len(batch), bool(batch)
            if has_events:
                yield batch
            if closed:
                self._read_trailer(buffer)
                return
            if at_end:
                self.truncated = True
                return
            if len(buffer) > MAX_EVENT_BYTES:
                raise DiagError(f"one event is over the limit of {MAX_EVENT_BYTES >> 20} MiB")
            retry_at = 0 if has_events else min(2 * len(buffer), MAX_EVENT_BYTES)  # keeps a huge event linear

    def _skip_header(self) -> bytes:
        buffer, position, depth, key_at = b"", 0, 0, None
        for piece in _growing(self.pieces):
            buffer += piece
            opening = buffer.lstrip()[:1]
            if opening == b"[":
                self._bare_list = True
                return buffer.lstrip()[1:]
            if opening not in (b"", b"{"):
                raise DiagError(_NOT_A_TRACE)
            for token in _TOKEN.finditer(buffer, position):
                text = token.group()
                if token[1] == b"" and token.end() >= len(buffer) - 1:
                    break  # a string that goes on in the next piece
                position = token.end()
                if text == b"[" and key_at is not None:
                    self._add_to_header(buffer[:key_at].rstrip().rstrip(b",") + b"}")
                    return buffer[position:]
                depth += (text in b"[{") - (text in b"]}")
                key_at = token.start() if text == _EVENTS_KEY and depth == 1 else None
                if depth > MAX_HEADER_NESTING:
                    raise DiagError(f"its header nests deeper than the limit of {MAX_HEADER_NESTING} levels")
            if len(buffer) > MAX_EVENT_BYTES:
                raise DiagError(f"it has no traceEvents in its first {MAX_EVENT_BYTES >> 20} MiB, the limit")
        raise DiagError(_NOT_A_TRACE if buffer.strip() else "it is empty")

    def _quick(self, buffer: bytes) -> tuple[list[T], bytes]:
        cut, tries = len(buffer), 0
        while tries < 3 and (cut := buffer.rfind(b"}", 0, cut)) >= 0:
            if following := _NEXT_EVENT.match(buffer, cut + 1):
                try:
                    return self.decode(b"".join((b"[", memoryview(buffer)[: cut + 1], b"]"))), buffer[
                        following.end() - 1 :
                    ]
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    tries += 1
        return [], buffer

    def _careful(self, buffer: bytes, at_end: bool) -> tuple[list[T], bytes, bool]:
        text, position = buffer.decode(errors="surrogateescape"), 0
        events: list[T] = []
        while True:
            position = _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]
            if position == len(text) or text[position] == "]":
                rest = text[position + 1 :].encode(errors="surrogateescape")
                return events, rest, position < len(text)
            try:
                value, end = _LENIENT.raw_decode(text, position)
                if not isinstance(value, dict):
                    if not (self._read or events):
                        raise DiagError(_NOT_A_TRACE)
                    raise ValueError
                events += self._decode_one(text[position:end])
            except (ValueError, RecursionError) as error:
                if isinstance(error, RecursionError):
                    raise DiagError("an event nests deeper than Python can read") from None
                boundary = _BETWEEN_EVENTS.search(text, position)
                boundary = boundary or (_END_OF_EVENTS.search(text, position) if at_end else None)
                cut_short = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(text) - 32
                )
                if not boundary or (cut_short and not at_end):
                    return events, text[position:].encode(errors="surrogateescape"), False
                end = boundary.start() + 1
                events += self._mend(text[position:end])
            position = end
            if self.skipped > max(MAX_DAMAGED_EVENTS, self._read + len(events)):
                raise DiagError("most of its events are unreadable")

    def _decode_one(self, text: str) -> list[T]:
        valid = text.encode(errors="surrogateescape").decode(errors="replace")
        try:
            return self.decode(b"[%b]" % valid.encode())
        except msgspec.ValidationError:
            self.skipped += 1
            return []
        except msgspec.DecodeError:  # NaN, or a raw newline in a string
            try:
                return self.decode(msgspec.json.encode([_LENIENT.decode(valid)]))
            except (msgspec.DecodeError, UnicodeEncodeError, OverflowError):
                self.skipped += 1
                return []

    def _mend(self, text: str) -> list[T]:
        """torch writes names and paths into its JSON without escaping them."""
        mended = _escape_values(text)
        try:
            value = _LENIENT.decode(mended)
        except (ValueError, RecursionError):
            value = None
        # Damage that spans two events must not pass for one event with a strange name.
        if not isinstance(value, dict) or text.count('"ph"') != 1:
            self.skipped += 1
            return []
        events = self._decode_one(mended)
        self.repaired += len(events)
        return events

    def _read_trailer(self, buffer: bytes) -> None:
        for piece in self.pieces:
            if len(buffer) < MAX_EVENT_BYTES:
                buffer += piece
        self.trailer = buffer
        if self._bare_list:
            self.truncated = bool(buffer.strip())
        elif not self._add_to_header(b"{" + buffer.lstrip().lstrip(b",")):
            # Either the file stops in its last keys, or a stray bracket ended the events early.
            self.truncated = b'"ph"' in buffer or not buffer.rstrip().endswith(b"}")

    def _add_to_header(self, data: bytes) -> bool:
        text = data.decode(errors="replace")
        for mend in (str, _escape_values):
            try:
                self.header.update(_LENIENT.decode(mend(text)))
            except (ValueError, RecursionError):
                continue
            return True
        return False


def _growing(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Twice as much each time, so that reading a long string again after each takes linear time in all."""
    n_pieces = 1
    while joined := list(islice(pieces, n_pieces)):
        yield b"".join(joined)
        n_pieces *= 2


def _escape_values(text: str) -> str:
    return _STRING_VALUE.sub(lambda m: m[1] + m[2].replace("\\", "\\\\").replace('"', '\\"') + m[3], text)
