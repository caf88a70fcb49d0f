import os
import re
import shutil

import pytest
from hypothesis import settings

from diag.errors import DiagError
from diag.nsys_tool import NSYS_VARIABLE, Nsys
from tests.support.running import ROOT, missing

# Tests run side by side, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
os.environ["COLUMNS"] = "80"
if (ROOT / ".tools/nsys").exists():
    os.environ.setdefault(NSYS_VARIABLE, str((ROOT / ".tools/nsys").resolve()))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def nsys(tmp_path, monkeypatch):
    monkeypatch.setenv("DIAG_CACHE", str(tmp_path / "cache"))  # where the reports go
    try:
        return Nsys.find()
    except DiagError:
        missing("nsys is not installed; `make nsys` installs it")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        missing("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def is_problem(message):
    """Our policy stops Perfetto's calls to other servers, and a deleted run is a 404. The browser logs both."""
    return message.type == "error" and not re.search(r"/perfetto/|/live_reload|/diag/traces", message.location["url"])


@pytest.fixture
def page(browser):
    """Fails the test on a console error, or on a request that leaves this machine."""
    context, problems = browser.new_context(), []

    def block_outside(route):
        if route.request.url.startswith(("file:", "http://127.0.0.1:")):
            return route.continue_()
        problems.append(f"outside request: {route.request.url}")
        return route.abort()

    context.route("**/*", block_outside)
    opened = context.new_page()
    opened.on("console", lambda message: is_problem(message) and problems.append(message.text))
    opened.on("pageerror", lambda error: problems.append(str(error)))
    yield opened
    context.close()
    assert not problems
