"""Makes the copy of an nsys capture that a run folder keeps.

nsys records the environment and the command line of the program and of other processes, and the program's output.
So its report stays outside the run folder, and the copy has only the tables that diag reads.
"""

import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.nsys_tool import Nsys
from diag.privacy import redact

_KEPT_TABLES = ("CUPTI_ACTIVITY_KIND_", "ENUM_", "NVTX_EVENTS", "PROFILER_OVERHEAD", "TARGET_INFO_GPU", "StringIds")
_NAME_COLUMNS = {"nameId", "textId", "demangledName", "shortName", "mangledName"}
_PAYLOAD_COLUMNS = {"jsonText", "jsonTextId", "binaryData"}


def private_folder(label: str) -> Path:
    """For the report. Only its owner can read it."""
    parent = store.cache_folder() / "nsys"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{store.slug(label)}-", dir=parent))
    except OSError as error:
        raise DiagError(f"Cannot create {parent}: {error.strerror}. Set DIAG_CACHE to another folder.") from None


def export_for_sharing(tool: Nsys, report: Path, copy: Path) -> None:
    whole = report.with_suffix(".sqlite")
    try:
        tool.export(report, whole)
        with closing(sqlite3.connect(whole, isolation_level=None)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            _keep_only_events(database)
            database.execute("VACUUM INTO ?", (str(copy.absolute()),))  # a new file, with no deleted row in it
    except sqlite3.Error as error:
        copy.unlink(missing_ok=True)
        raise DiagError(f"Cannot write {copy}: {error}. The capture is in {report}.") from None
    finally:
        whole.unlink(missing_ok=True)


def _keep_only_events(database: sqlite3.Connection) -> None:
    columns = {}
    for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
        if table.startswith(_KEPT_TABLES):
            columns[table] = {row[1] for row in database.execute(f'PRAGMA table_info("{table}")')}
        elif not table.startswith("sqlite_"):
            database.execute(f'DROP TABLE "{table}"')
    used = [
        f'SELECT ifnull({name}, -1) FROM "{table}"' for table, own in columns.items() for name in own & _NAME_COLUMNS
    ]
    if "StringIds" in columns:
        database.execute(f"DELETE FROM StringIds WHERE id NOT IN ({' UNION '.join(used)})")
    if "NVTX_EVENTS" in columns:
        database.create_function("redact", 1, cache(_range_name))
        cleared = "".join(f", {name} = NULL" for name in columns["NVTX_EVENTS"] & _PAYLOAD_COLUMNS)
        database.execute(f"UPDATE NVTX_EVENTS SET text = redact(text){cleared}")
        database.execute("UPDATE StringIds SET value = redact(value) WHERE id IN (SELECT textId FROM NVTX_EVENTS)")


def _range_name(text: str | None) -> str | None:
    return text and (text if text.startswith(("diag.", "aten::")) else redact(text))
