"""From the page to its evidence, and the whole trace inside TensorBoard, with outside requests blocked."""

import shutil
import socket
from pathlib import Path

import pytest

import diag
from diag.api import viewers
from tests.support.handmade import gpu_bound, host_bound
from tests.support.running import TINY, real_trace, write

pytestmark = pytest.mark.slow
CUT_OFF = """[document.documentElement, ...document.querySelectorAll(".scroll")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.textContent.slice(0, 80))"""


def open_page(page, name):
    diag.analyze(real_trace(name), out="run")
    page.goto(Path("run/report.html").resolve().as_uri())


@pytest.mark.parametrize(
    ("name", "code", "selected"),
    [
        ("break1_h100_with", "graph-break", "graph-break"),
        ("nanogpt_repeated_gap", "slow-line", "slow-line"),
        ("timesformer_h100_shapes", "slow-line", "model.py:40"),
        ("nanogpt_ranks", "exposed-communication", "exposed-communication"),
    ],
)
def test_a_finding_leads_to_its_place_in_the_timeline(page, name, code, selected):
    page.set_viewport_size({"width": 390, "height": 800})
    open_page(page, name)
    page.locator(f'article[data-code="{code}"] .locate').first.click()
    assert selected in page.locator(".selected:visible").inner_text()
    page.evaluate("document.querySelectorAll('details').forEach((details) => { details.open = true; })")
    assert page.evaluate(CUT_OFF) == []


def test_a_gap_leads_to_its_own_step_and_the_keyboard_selects(page):
    open_page(page, "nanogpt_repeated_gap")
    page.get_by_text("longest idle gaps").click()
    cell = page.locator("td[data-step]").first
    cell.locator(".locate").click()
    assert page.locator("select.step").input_value().startswith(f"step {cell.get_attribute('data-step')}")
    before = page.locator(".selected").inner_text()
    page.keyboard.press("ArrowUp")
    assert page.locator(".selected").inner_text() != before


def test_a_table_is_filtered_by_whole_names(page):
    open_page(page, "nanogpt_repeated_gap")
    page.get_by_label("Filter kernels").fill("linear_relu_square")
    assert page.locator("details:has([aria-label='Filter kernels']) .rows").inner_text().startswith("1 of ")


def test_a_layer_and_a_line_open_into_their_operators_and_kernels(page):
    open_page(page, "timesformer_h100_shapes")
    page.locator('.flame button[data-layer^="TimesformerLayer"]').first.click()
    first = page.locator(".chosen-layer li").first
    assert (first.locator("b").inner_text(), len(first.locator("div").inner_text()) > 9) == ("aten::_softmax", True)
    kernel = first.locator("div").inner_text()
    first.locator(".locate").click()
    assert kernel in page.locator(".selected").inner_text()
    lines = page.locator("details", has_text="your lines")
    lines.locator("summary").click()
    lines.locator(".open").first.click()
    assert "aten::" in lines.locator(".contents").inner_text()


def test_a_sweep_links_to_its_cells_as_a_file_and_in_tensorboard(page):
    model = write("m.py", TINY + "def get_inputs(batch_size):\n    return torch.ones(batch_size, 16)\n")
    diag.sweep(model, batch_size=[1, 4], dtype="float32", rounds=2, device="cpu", out="logs/sweep")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(Path("logs/sweep/report.html").resolve().as_uri())
    assert ("per sample" in page.inner_text("main"), page.evaluate(CUT_OFF)) == (True, [])
    page.locator("a.cell").last.click()
    page.get_by_text("float32[4, 16]").wait_for()
    page.set_viewport_size({"width": 1200, "height": 800})
    with viewers.tensorboard(Path("logs")) as server:
        page.goto(f"{server.address}?diagRun=sweep#diag")
        shown = page.frame_locator("iframe").frame_locator("iframe")
        shown.locator("a.cell").first.click()
        shown.get_by_text("float32[1, 16]").wait_for()
        page.goto("about:blank")


def test_the_tab_follows_its_folder_and_the_dark_setting(page):
    Path("logs").mkdir()
    with viewers.tensorboard(Path("logs")) as server:
        page.goto(f"{server.address}#diag")
        tab = page.frame_locator("iframe")
        shown = tab.frame_locator("iframe")
        tab.get_by_text("There is no run or trace here").wait_for()
        diag.analyze(gpu_bound().write(Path("t.json")), out="elsewhere")
        Path("logs/link").symlink_to("../elsewhere")
        page.reload()
        shown.get_by_text("limited by its kernels").wait_for()
        host_bound().write(Path("t.json"))
        page.emulate_media(color_scheme="null")  # Playwright would otherwise force the light one on every frame
        page.goto(f"{server.address}?darkMode=true#diag")
        shown.get_by_text("limited by host code").wait_for()
        assert shown.locator("body").evaluate("body => getComputedStyle(body).backgroundColor") == "rgb(15, 19, 24)"
        page.goto("about:blank")


def test_the_tab_keeps_its_run_in_the_address_and_opens_the_whole_trace(page):
    Path("logs/deep/er").mkdir(parents=True)
    Path("logs/config.json").write_text("{}")
    diag.analyze(gpu_bound().write(Path("first.json")), out="logs/saved")
    Path("logs/saved/report.html").unlink()
    host_bound().write_nsys(Path("logs/deep/er/bare.sqlite"))
    before = sorted(Path("logs").rglob("*"))
    with viewers.tensorboard(Path("logs")) as server:
        page.goto(f"{server.address}#diag")
        tab = page.frame_locator("iframe")
        shown = tab.frame_locator("iframe")
        shown.get_by_text("bare takes").wait_for()
        assert tab.get_by_label("Run").locator("option").count() == 2
        tab.get_by_label("Run").select_option("saved")
        shown.get_by_text("first takes").wait_for()
        page.reload()
        shown.get_by_text("first takes").wait_for()
        page.go_back()
        shown.get_by_text("bare takes").wait_for()
        assert sorted(Path("logs").rglob("*")) == before
        tab.get_by_label("View").select_option("bare")
        shown.get_by_text("diag 16777216").first.wait_for(timeout=90_000)
        shutil.rmtree("logs/saved")
        tab.get_by_label("Run").select_option("saved")
        tab.get_by_text("no longer in the folder").wait_for()
        page.goto("about:blank")


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(diag.DiagError, match="is in use"):
        viewers.tensorboard(Path(), taken.getsockname()[1]).__enter__()
