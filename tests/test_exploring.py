"""From the page to its evidence, and the whole trace inside TensorBoard, with outside requests blocked."""

import shutil
import socket
from pathlib import Path

import pytest

import diag
from diag.api import viewers
from tests.support.handmade import gpu_bound, host_bound
from tests.support.running import real_trace

pytestmark = pytest.mark.slow


def open_page(page, name):
    diag.analyze(real_trace(name), out="run")
    page.goto(Path("run/report.html").resolve().as_uri())


@pytest.mark.parametrize(
    ("name", "code", "selected"),
    [
        ("break1_h100_with", "graph-break", "Torch-Compiled Region"),
        ("nanogpt_repeated_gap", "slow-line", "dispatch"),
        ("timesformer_h100_shapes", "misaligned-matmul", "model.py:40"),
        ("nanogpt_ranks", "exposed-communication", "nccl"),
    ],
)
def test_a_finding_leads_to_its_place_in_the_timeline(page, name, code, selected):
    page.set_viewport_size({"width": 390, "height": 800})
    open_page(page, name)
    page.locator(f'article[data-code="{code}"] .locate').first.click()
    assert selected in page.locator(".selected:visible").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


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
