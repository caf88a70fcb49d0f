from pathlib import Path

import diag
from tests.support.handmade import Trace, gpu_bound, host_bound
from tests.support.running import real_trace

MARKUP = "</script><img src=x onerror=console.error('ran')>"
OPEN_ALL = """() => {
    document.querySelectorAll("details").forEach((details) => { details.open = true; });
    document.querySelectorAll("button.more:not([hidden])").forEach((button) => button.click());
}"""
CUT_OFF = """[...document.querySelectorAll("main, main *:not(svg *, .frames *, option)")]
    .filter((box) => box.getBoundingClientRect().right > innerWidth).map((box) => box.outerHTML.slice(0, 120))"""


def show(page, folder="run"):
    page.goto(Path(folder, "report.html").resolve().as_uri())
    page.wait_for_selector("body[data-ready]")


def show_trace(page, trace):
    """A real trace by its name, or a handmade one."""
    results = diag.analyze(real_trace(trace) if isinstance(trace, str) else trace.write(Path("t.json")), out="run")
    show(page)
    return results


def comparison():
    slow = host_bound(name=MARKUP).kernel(610, 620, 9, "other")
    diag.compare(gpu_bound(length=20).write(Path("fast.json")), slow.write(Path("slow.json")), out="run")
    return Path("run").resolve()


def table(page, title):
    found = page.locator("details", has=page.locator("summary", has_text=title)).first
    found.evaluate("details => { details.open = true; }")
    return found


def selection(page):
    """The panel under the timeline, as terms and values. A repeated term keeps its values in order."""
    panel, found = page.locator(".selected:not(:empty)"), {}
    for term, value in zip(*(panel.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True):
        found[term] = f"{found[term]}; {value}" if term in found else value
    return found


def two_layers(steps=3):
    """Each layer multiplies with the same kernel, and the second takes longer. A gap of 400 µs follows the first."""
    trace = Trace()
    for step in range(steps):
        at = step * 1000
        trace.step(step, at, 1000).host("train.py(3): step", at + 1, 990, "python_function")
        trace.host("nn.Module: Net_0", at + 2, 980, "python_function")
        for name, start, length in (("First_0", 10, 100), ("Second_0", 520, 300)):
            trace.host(f"nn.Module: {name}", at + start, 40, "python_function")
            trace.host("aten::mul", at + start + 1, 10).kernel(at + start + 2, at + start + 10, length, "multiply")
        trace.host("aten::relu", at + 570, 10).kernel(at + 571, at + 830, 160, "rectify")
    return trace


def zoom_and_sort(frame):
    frame.locator("body[data-ready]").wait_for()
    frame.locator("#zoom-in").click()
    canvas = frame.locator("canvas").first
    zoomed = canvas.evaluate("canvas => canvas.toDataURL()")
    assert frame.locator("#shown").inner_text() == "showing 250 µs of 500 µs"
    frame.locator("#zoom-reset").click()
    assert canvas.evaluate("canvas => canvas.toDataURL()") != zoomed
    changes = frame.locator("table.sortable").first
    for order in ([MARKUP, "other", "work"], ["work", "other", MARKUP]):
        changes.get_by_role("button", name="difference").click()
        assert changes.locator("td.name").all_inner_texts() == order
