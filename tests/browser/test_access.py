"""report.html on a phone, by keyboard, and for weak eyes."""

import pytest

from tests.browser.helpers import CUT_OFF, OPEN_ALL, comparison, selection, show, show_trace, table, two_layers
from tests.support.handmade import host_bound

pytestmark = pytest.mark.slow
LONG_NAME = "void kernel<" + "some::argument, " * 30 + ">(the_end)"
# Words whose letters lie on more than one line.
BROKEN_WORDS = """() => {
    const broken = [], walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/[A-Za-z0-9]{2,36}/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        const tops = new Set([...range.getClientRects()].filter((box) => box.width).map((box) => Math.round(box.top)));
        if (tops.size > 1 && word[0].length < 36) broken.push(word[0]);
    }
    return broken;
}"""
LOW_CONTRAST = """() => {
    const levels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const luminance = (colour) => levels(colour).slice(0, 3).map((level) => level / 255)
        .map((level) => level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4)
        .reduce((sum, level, channel) => sum + level * [0.2126, 0.7152, 0.0722][channel], 0);
    const behind = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return levels(colour)[3] === 0 ? behind(node.parentElement) : colour;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    return [...document.querySelectorAll("main *:not(option, title)")].filter(hasText).filter((node) => {
        const style = getComputedStyle(node), pair = [node.closest("svg") ? style.fill : style.color, behind(node)];
        const [dark, light] = pair.map(luminance).sort((a, b) => a - b);
        return (light + 0.05) / (dark + 0.05) < 4.5;
    }).map((node) => node.outerHTML.slice(0, 120));
}"""
IS_FOCUS_SEEN = """() => {
    const node = document.activeElement, box = node.getClientRects()[0];
    const top = Math.max(box.top, 0), bottom = Math.min(box.bottom, innerHeight);
    const uppermost = document.elementFromPoint(box.left + box.width / 2, (top + bottom) / 2);
    return top < bottom && node.contains(uppermost) && getComputedStyle(node).outlineStyle !== "none";
}"""


@pytest.mark.parametrize("trace", [host_bound(name=LONG_NAME), "qwen05b_h100_stack", "hta_a100_train_graphs_nccl"])
def test_a_phone_shows_whole_words_and_percentages(page, trace):
    page.set_viewport_size({"width": 390, "height": 800})
    step = show_trace(page, trace).runs[0].step
    assert f"kernel {step.kernel_us / step.wall_us:.0%}" in page.locator(".chart .key").first.inner_text()
    page.evaluate("document.querySelectorAll('details').forEach((details) => { details.open = true; })")
    assert (page.evaluate(CUT_OFF), page.evaluate(BROKEN_WORDS)) == ([], [])


def test_the_flame_graph_zooms_on_a_phone_and_by_keyboard(page):
    page.set_viewport_size({"width": 390, "height": 800})
    show_trace(page, two_layers())
    frames, first = page.locator(".frames"), page.locator('.frames [data-name="First_0"]')
    assert first.bounding_box()["width"] < 100
    first.click()
    assert (first.bounding_box()["width"], first.inner_text()) == (frames.bounding_box()["width"], "First_0")
    frames.focus()
    for key in ("Escape", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert page.locator(".chosen-call b").first.inner_text() == "Second_0"
    assert page.locator(".frames .chosen").bounding_box()["width"] == frames.bounding_box()["width"]
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert selection(page)["layer"] == "Second_0"


@pytest.mark.parametrize("trace", [two_layers(), "qwen05b_h100_stack"])
def test_the_gaps_are_a_few_keys_away_and_focus_is_always_seen(page, trace):
    show_trace(page, trace)
    for _ in range(15):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "longest idle gaps":
            break
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert ("idle gap" in selection(page), page.evaluate("document.activeElement.tagName")) == (True, "CANVAS")
    assert page.locator(":is(.frames, svg) :is([tabindex], button, a)").count() == 0
    while page.evaluate("!document.activeElement.textContent.startsWith('kernels')"):
        page.keyboard.press("Tab")
        assert page.evaluate(IS_FOCUS_SEEN)


def test_a_cut_name_shows_that_it_is_cut_and_opens_by_keyboard(page):
    show_trace(page, host_bound(name=LONG_NAME))
    cell = table(page, "kernels").locator("td.name")
    assert cell.locator("span").first.inner_text().endswith("…")
    cell.get_by_role("button", name="show whole name").focus()
    page.keyboard.press("Enter")
    assert cell.locator("span").first.inner_text() == LONG_NAME


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("trace", [None, "timesformer_h100_shapes"], ids=["comparison", "timesformer"])
def test_all_text_has_the_contrast_of_wcag_aa(page, theme, trace):
    show_trace(page, trace) if trace else show(page, comparison())
    page.evaluate("theme => postMessage({ theme }, '*')", theme)
    page.wait_for_selector(f"html[data-theme={theme}]")
    page.locator(".locate").first.click()
    page.evaluate(OPEN_ALL)
    assert page.evaluate(LOW_CONTRAST) == []


def test_the_page_follows_the_systems_dark_theme(page, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("Firefox cannot be told the system's theme")
    page.emulate_media(color_scheme="dark")
    show(page, comparison())
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 24)"
