"""diag's tab in the real TensorBoard, and whole traces in the real Perfetto."""

import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

import diag
from diag.api import viewers
from diag.trace.read import read_trace
from tests.browser.helpers import CUT_OFF, comparison, show, zoom_and_sort
from tests.support.handmade import as_the_first_release_saved_it, gpu_bound, host_bound
from tests.support.running import DIAG, TINY, real_trace, serving, wait_until, write

pytestmark = pytest.mark.slow
QUERY = """async (body, sql) => {
    const result = await app.trace.engine.query(sql), rows = [];
    for (const row = result.iter({}); row.valid(); row.next()) {
        rows.push(result.columns().map((name) => String(row.get(name))));
    }
    return rows;
}"""


@contextmanager
def opened(page, path, query=""):
    """The tab's frame, and the frame in it. The address is the bare one."""
    with viewers.tensorboard(Path(path)) as server:
        page.goto(server.address + query)
        tab = page.frame_locator("iframe")
        yield tab, tab.frame_locator("iframe")
        page.goto("about:blank")


def headline(shown):
    return expect(shown.locator("h1"))


def toggle_theme(page, name):
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name=name).click()


def test_view_opens_our_tab_on_loopback_and_stops_when_its_terminal_closes(page):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # if the tests run under nohup, diag would keep to that
    with serving([*DIAG, "view", comparison()], "TensorBoard: ") as (process, address):
        assert address.startswith("http://127.0.0.1:")
        page.goto(address.partition("#")[0])
        zoom_and_sort(page.frame_locator("iframe").frame_locator("iframe"))
        page.goto("about:blank")
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGHUP)
        assert process.wait(30) == 0
        wait_until(lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children), 20)


def test_an_address_that_names_only_a_trace_opens_it_in_the_first_run(page):
    diag.analyze(gpu_bound().write(Path("t.json")), out="logs/run")
    with opened(page, "logs", "?diagTrace=t") as (tab, _):
        expect(tab.get_by_label("View")).to_have_value("t", timeout=30_000)


def test_new_runs_appear_and_saved_ones_never_change(page):
    Path("logs").mkdir()
    with opened(page, "logs") as (tab, shown):
        tab.get_by_text("There is no run or trace here").wait_for()
        diag.analyze(gpu_bound().write(Path("t.json")), out="elsewhere")
        host_bound().write(Path("t.json"))
        Path("logs/link").symlink_to("../elsewhere")
        headline(shown).to_contain_text("limited by its kernels", timeout=30_000)
        expect(tab.get_by_label("View").locator("option")).to_have_text(["Report", "Whole trace: t"])

        as_the_first_release_saved_it(gpu_bound().write(Path("old.json")), "logs/old")
        host_bound().write(Path("old.json"))
        tab.get_by_label("Run").select_option("old", timeout=30_000)
        expect(tab.get_by_label("Status")).to_contain_text("has been modified since this run was saved")
        headline(shown).to_contain_text("old takes 1.00 ms per step, limited by its kernels")
        expect(tab.get_by_label("View").locator("option")).to_have_text(["Report"])


def test_the_address_names_what_is_shown_through_history_themes_and_other_tabs(page):
    Path("logs/deep/er").mkdir(parents=True)
    Path("logs/config.json").write_text("{}")
    diag.analyze(gpu_bound().write(Path("first.json")), out="logs/saved")
    Path("logs/saved/report.html").unlink()
    host_bound().write_nsys(Path("logs/deep/er/bare.sqlite"))
    before = sorted(Path("logs").rglob("*"))
    with opened(page, "logs") as (tab, shown):

        def stays_after_a_reload(name):
            headline(shown).to_contain_text(f"{name} takes", timeout=30_000)
            page.wait_for_timeout(500)  # TensorBoard's router rewrites the address a little later
            page.reload()
            headline(shown).to_contain_text(f"{name} takes", timeout=30_000)

        stays_after_a_reload("bare")
        assert tab.get_by_label("Run").locator("option").count() == 2
        tab.get_by_label("Run").select_option("saved")
        toggle_theme(page, "Dark")
        expect(shown.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)", timeout=30_000)
        stays_after_a_reload("first")
        page.evaluate("history.back()")
        stays_after_a_reload("bare")
        page.evaluate("history.forward()")
        stays_after_a_reload("first")
        assert sorted(Path("logs").rglob("*")) == before

        shown.locator("body[data-ready] #zoom-in").click()
        for tab_name in ("scalars", "diag"):
            page.evaluate("name => { location.hash = name; }", tab_name)
            page.wait_for_timeout(500)
        expect(shown.locator("#shown")).to_have_text("showing 500 µs of 1.00 ms")

        Path("logs/deep/er/bare.sqlite").unlink()
        page.evaluate("history.go(-3)")
        expect(tab.get_by_label("Status")).to_contain_text("no longer in the folder")
        expect(tab.get_by_label("View").locator("option")).to_have_text(["Report"])


@pytest.mark.parametrize("is_saved", [False, True], ids=["the trace", "a run that was moved"])
def test_perfetto_drops_no_event_and_shows_the_gpu_first(page, is_saved):
    path = trace = real_trace("hta_v100_ns_nccl")
    if is_saved:
        diag.analyze(shutil.copy(trace, "."), out="run")
        Path(trace.name).unlink()
        path = Path("run").rename("moved")
    with opened(page, path) as (tab, shown):
        tab.get_by_label("View").select_option("hta_v100_ns_nccl", timeout=60_000)
        stream = shown.get_by_text("GPU 0 stream 7").first
        stream.wait_for(timeout=120_000)
        assert stream.bounding_box()["y"] < 500
        body, timeline = shown.locator("body"), read_trace(trace)
        assert body.evaluate(QUERY, "select name from stats where value > 0 and severity != 'info'") == []
        kept = "select count(*) from slice where category in ('kernel', 'gpu_memcpy', 'gpu_memset')"
        assert body.evaluate(QUERY, kept) == [[str(len(timeline.ops))]]
        toggle_theme(page, "Dark")
        shown.locator(".pf-theme-provider--dark").wait_for(state="attached")


def test_a_sweep_links_to_its_cells_as_a_file_and_in_tensorboard(page):
    model = write("m.py", TINY + "def get_inputs(batch_size):\n    return torch.ones(batch_size, 16)\n")
    diag.sweep(model, batch_size=[1, 4], dtype="float32", rounds=2, device="cpu", out="logs/sweep")
    page.set_viewport_size({"width": 390, "height": 800})
    show(page, "logs/sweep")
    assert ("per sample" in page.inner_text("main"), page.evaluate(CUT_OFF)) == (True, [])
    page.locator("svg.plot").focus()
    page.keyboard.press("ArrowRight")
    assert page.locator("svg.plot + p").inner_text().startswith("eager, batch 1: ")
    page.locator("a.cell").last.click()
    page.get_by_text("float32[4, 16]").wait_for()
    page.set_viewport_size({"width": 1200, "height": 800})
    with opened(page, "logs", "?diagRun=sweep") as (_, shown):
        shown.locator("a.cell").first.click()
        shown.get_by_text("float32[1, 16]").wait_for()
