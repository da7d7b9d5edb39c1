"""The pages of `headway trace` and `headway report`, in Chromium."""

import os
import shutil
from pathlib import Path

import pytest

from tests.commands import headway
from tests.report.samples import lines, record, write

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if os.environ.get("HEADWAY_BROWSER") != "required":
        pytest.importorskip("playwright")
        pytest.importorskip("matplotlib")
        if chromium is None:
            pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, tmp_path, monkeypatch):
    """Opens a file. A page that raises an error, shows a dialog or asks for anything else fails the test."""
    monkeypatch.chdir(tmp_path)
    page, faults, opened = browser.new_page(), [], []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url in opened or faults.append(request.url))

    def open_file(name):
        opened.append((tmp_path / name).as_uri())
        page.goto(opened[-1])
        return page

    yield open_file
    page.close()
    assert not faults


def centre(page):
    return page.evaluate(
        "() => { const b = now.getBoundingClientRect(); return [b.x + b.width / 2, b.y + b.height / 2] }"
    )


def test_step_through_a_program(visit):
    headway("trace --heads 2 --length 256 --head-dim 512 --causal --layout bhsd --tile 64x32 --html t.html")
    page = visit("t.html")
    assert page.locator("#program option").count() == 8
    page.select_option("#program", label="5: batch 0, head 1, rows 64:128")
    assert f"q {256 * 512 + 64 * 512}" in page.inner_text("#offsets") and page.is_disabled("#previous")
    steps, centres = [], []
    for _ in range(4):
        steps.append(page.inner_text("#tile"))
        centres.append(centre(page))
        page.keyboard.press("ArrowRight")
    kinds = ("full", "full", "masked", "masked")
    assert steps == [f"{i + 1} of 4: rows 64:128, keys {32 * i}:{32 * i + 32}, {kinds[i]}" for i in range(4)]
    assert [x for x, _ in centres] == sorted({x for x, _ in centres}) and page.is_disabled("#next")
    page.click("#previous")
    assert page.inner_text("#tile") == steps[2] and f"k {256 * 512 + 64 * 512}" in page.inner_text("#tile-offsets")

    page.select_option("#program", label="1: batch 0, head 1, rows 192:256")
    page.mouse.click(*centres[1])
    assert (page.input_value("#program"), page.inner_text("#tile")) == ("5", steps[1])


def test_values_other_operators_and_large_traces(visit):
    headway("trace --length 8 --causal --tile 4x4 --program 0 --values --html values.html")
    page = visit("values.html")
    page.click("#next")
    assert "5 | ##.." in page.inner_text("#values") and "out: error" in page.inner_text("#values")

    headway("trace mla --kv-lengths 100,700 --batch-invariant --html mla.html")
    page = visit("mla.html")
    assert "keys 0:" in page.inner_text("#tile") and "batch 0" in page.inner_text("#tile")
    page.select_option("#program", "1")
    assert page.inner_text("#tile") == "It visits no tile."

    headway("trace depth --length 20 --dim 1024 --html depth.html")
    page = visit("depth.html")
    page.select_option("#program", "19")
    assert "tokens 19:20" in page.inner_text("#tile") and "19" in page.locator("#sheet text").all_text_contents()

    headway("trace --length 8000000 --html large.html")
    page = visit("large.html")
    assert "Pick others with --program" in page.inner_text("header") and page.is_visible("#sheet svg")


def test_the_report_keeps_names_as_text_in_light_and_dark(visit):
    name, impl = "<img src=x onerror=alert(1)>", "</svg><script>alert(2)"
    failed = record("broken", None, name=name, err={"type": "E", "msg": "</p><script>alert(3)</script>"})
    write(Path(), "a", lines(record(name=name), record(impl, 2.0, name=name), failed) + '{"cut')
    headway("report a --all --html report.html")
    page = visit("report.html")
    assert page.locator("script, img").count() == 0
    assert page.locator("tr").nth(1).locator("td").all_inner_texts()[::2] == [name, "1.0000", impl, "2.00x"]
    assert "failed" in page.inner_text("tr.failed") and "line 4 is cut short" in page.inner_text("body")
    assert {name, impl, "Roofline"} <= set(page.locator("svg text").all_text_contents())

    title, inks = page.locator("svg text", has_text="Roofline"), []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        inks.append(title.evaluate("text => getComputedStyle(text).fill"))
    assert inks == ["rgb(31, 35, 40)", "rgb(240, 246, 252)"]
