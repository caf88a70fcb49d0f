"""Each test runs in Chromium and in Firefox, and fails on a console error or a request that leaves this machine."""

import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.running import missing

PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox-esr", "firefox")}

PERFETTOS_OWN_CALLS = re.compile(r"directive: “default-src .self. blob:|/live_reload")  # as Firefox reports them


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request):
    program = next(filter(None, map(shutil.which, PROGRAMS[request.param])), None)
    if not program:
        missing(f"{request.param} is not on PATH")
    with sync_playwright() as playwright:
        channel = "moz-firefox" if request.param == "firefox" else None  # the stock Firefox, through WebDriver BiDi
        yield getattr(playwright, request.param).launch(executable_path=program, channel=channel)


def is_problem(message):
    """Our policy stops Perfetto's calls to other servers, and a deleted run is a 404. The browser logs both."""
    return message.type == "error" and not re.search(r"/perfetto/|/live_reload|/diag/traces", message.location["url"])


@pytest.fixture
def page(browser):
    context, problems = browser.new_context(viewport={"width": 1200, "height": 800}), []

    def block_outside(route):
        problems.append(f"outside request: {route.request.url}")
        route.abort()

    context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), block_outside)
    opened = context.new_page()
    opened.on("console", lambda message: is_problem(message) and problems.append(message.text))
    opened.on("pageerror", lambda error: problems.append(str(error)))
    yield opened
    context.close()
    assert not [problem for problem in problems if not PERFETTOS_OWN_CALLS.search(problem)]
