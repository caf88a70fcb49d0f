"""diag's own TensorBoard tab, which shows the reports under the log folder and needs no internet."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from tensorboard.plugins import base_plugin

from diag import store

Application = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]
_MAX_DEPTH = 4


class DiagTab(base_plugin.TBPlugin):
    plugin_name = "diag"

    def __init__(self, context: Any) -> None:
        self._logdir = Path(context.logdir) if context.logdir else None

    def _reports(self) -> dict[str, Path]:
        found = {}
        for folder, subfolders, files in os.walk(self._logdir) if self._logdir else ():
            assert self._logdir
            relative, is_run = (
                Path(folder).relative_to(self._logdir),
                store.RESULTS in files and store.REPORT_PAGE in files,
            )
            subfolders[:] = [] if is_run or len(relative.parts) >= _MAX_DEPTH else sorted(subfolders, reverse=True)
            if is_run:
                found[relative.as_posix()] = Path(folder, store.REPORT_PAGE)
        return found

    def is_active(self) -> bool:
        return bool(self._reports())

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(es_module_path="/index.js", tab_name="diag", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Application]:
        script = resources.files("diag.export").joinpath("tab.js")
        return {
            "/index.js": _serving("text/javascript", lambda query: script.read_bytes()),
            "/runs": _serving("application/json", lambda query: json.dumps(list(self._reports())).encode()),
            "/report": _serving("text/html; charset=utf-8", self._report),
        }

    def _report(self, query: dict[str, list[str]]) -> bytes | None:
        page = self._reports().get(query.get("run", ["."])[0])  # only a listed name, never a path from the request
        return page.read_bytes() if page else None


def _serving(content_type: str, content: Callable[[dict[str, list[str]]], bytes | None]) -> Application:
    def application(environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        body = content(parse_qs(environ.get("QUERY_STRING", "")))
        headers = [("Content-Type", content_type), ("X-Content-Type-Options", "nosniff")]
        policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
        start_response("404 Not Found" if body is None else "200 OK", [*headers, ("Content-Security-Policy", policy)])
        return [body or b""]

    return application


def main() -> None:
    """TensorBoard for `diag view`. It ends when its standard input closes, so it cannot outlive a killed parent."""
    from tensorboard.main import run_main

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    run_main()
