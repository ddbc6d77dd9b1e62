"""The viewer in a real browser. One server and one browser serve all of these tests."""

import io
import math
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, write_room_directory
from PIL import Image

from camera import compute_relative_pose
from nanonvs.scenes.layouts import open_scene

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

SCENE_DEPTH = 3.5
TIMEOUT = 120  # seconds
FLAGS = ["--enable-unsafe-swiftshader", "--disable-quic", "--no-proxy-server", "--disable-background-networking"]
IDENTITY = torch.eye(4).double()


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    return write_room_directory(tmp_path_factory.mktemp("browser") / "scene", seed=2, views=3)


@pytest.fixture(scope="module")
def address(scene_directory):
    pytest.importorskip("viser")
    flags = ["--scene", scene_directory, "--port", "0", "--scale", str(SCENE_DEPTH), "--trust-poses"]
    command = [sys.executable, ROOT / "viewer.py", *flags, "--out", scene_directory.with_name("walks")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(m[0] for line in server.stdout if (m := re.search(r"http://127\.0\.0\.1:\d+(?=;)", line)))
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def open_tab(address, browser, scene_directory):
    def open_tab(width=800, height=600):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.goto(address)
        return BrowserTab(page, open_scene(scene_directory).c2w)

    with browser.new_context(has_touch=True) as context:  # its tabs share their local storage, as a user's do
        context.set_default_timeout(1000 * TIMEOUT)
        context.route(lambda url: url.startswith("http") and not url.startswith(address), lambda route: route.abort())
        yield open_tab


class BrowserTab:
    def __init__(self, page, input_poses):
        self.page = page
        self.input_poses = input_poses
        self.status = None
        self.steps, self.window = (page.locator("input[inputmode]").nth(i) for i in range(2))
        self.wait_for_new_view()

    def wait_for_new_view(self):
        """Wait for a new view, and then until no more come."""
        initial = self.status
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            self.page.wait_for_timeout(1000)
            previous, self.status = self.status, self.page.locator("input:disabled").input_value()
            if self.status == previous != initial and self.status.startswith("view"):
                return
        pytest.fail(f"the status stayed {self.status!r}")

    def reload_page(self):
        self.page.reload()
        self.status = None
        self.wait_for_new_view()

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click_button(self, name):
        self.get_button(name).click()
        self.wait_for_new_view()

    def hold_key(self, key, milliseconds=300):
        self.page.keyboard.press(key, delay=milliseconds)
        self.wait_for_new_view()

    def drag_mouse(self, right, down=0, button="left"):
        mouse = self.page.mouse
        mouse.move(250, 300)
        mouse.down(button=button)
        mouse.move(250 + right, 300 + down, steps=3)
        mouse.up(button=button)
        self.wait_for_new_view()

    def type_number(self, box, text):
        box.select_text()
        box.press_sequentially(text, delay=50)
        box.press("Enter")

    def save_walk(self, click_count=1):
        """The walk's poses, in the first input's frame and in scene depths. The walk must have changed."""
        message = self.page.locator("#saved")
        previous = message.inner_text() if message.count() else "no message"
        self.get_button("Save the walk").click(click_count=click_count)
        message.filter(has_text="Saved", has_not_text=previous).wait_for()
        directory = re.fullmatch(r"Saved \d+ views?: (.*)/[^/]+", message.inner_text())[1].removesuffix("/images")
        self.saved_directory = Path(directory)
        return compute_relative_pose(self.input_poses[0], open_scene(directory).c2w, SCENE_DEPTH)

    def capture_screen(self):
        return np.array(Image.open(io.BytesIO(self.page.screenshot())).convert("RGB")).astype(float)

    def capture_image(self):
        """A central part of the displayed image."""
        return self.capture_screen()[200:400, 120:320]

    def find_image_rows(self):
        """The first run of rows that are not black, right of viser's notifications."""
        rows = np.flatnonzero(self.capture_screen()[:, 340:380].max((1, 2)) > 30)
        return np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)[0]


def compute_difference(a, b):
    return np.abs(a - b).mean()


def test_mouse_and_keyboard_move_the_camera(open_tab):
    tab = open_tab()
    assert tab.page.title() == "nanonvs" and tab.page.get_by_text("to turn").is_visible()
    first_image = tab.capture_image()
    assert first_image.std() > 15
    assert tab.find_image_rows().mean() == pytest.approx(300, abs=4)  # 800x600 is no phone

    tab.drag_mouse(-40)
    turned = tab.save_walk()[-1]
    assert turned[:3, 3].norm() < 1e-6 and 0.03 < turned[0, 2] < 0.2  # in place, to the right
    assert compute_difference(tab.capture_image(), first_image) > 5
    tab.hold_key("ArrowLeft")
    start = tab.save_walk()[-1]
    assert start[:3, 3].norm() < 1e-6 and start[0, 2] < turned[0, 2] - 0.01

    strides = []
    for _ in range(3):
        tab.page.mouse.move(250, 300)
        for _ in range(4):
            tab.page.mouse.wheel(0, -120)
        tab.wait_for_new_view()
        strides.append(compute_relative_pose(start, start := tab.save_walk()[-1])[2, 3])
    assert min(strides) > 0.02 and strides[-1] > 0.8 * strides[0]
    tab.hold_key("d")
    assert compute_relative_pose(start, start := tab.save_walk()[-1])[0, 3] > 0.01
    tab.drag_mouse(60, button="right")
    assert compute_relative_pose(start, tab.save_walk()[-1])[0, 3] < -0.01

    tab.click_button("2")
    walk = tab.save_walk()
    assert_close(walk[-1], compute_relative_pose(*tab.input_poses[::2], SCENE_DEPTH), 2e-3)
    tab.click_button("Reset")
    assert compute_difference(tab.capture_image(), first_image) < 3 and tab.page.locator("#saved").is_visible()
    assert tab.save_walk()[: len(walk)].equal(walk)

    tab.hold_key("ArrowUp", 3000)
    walk = tab.save_walk()[len(walk) :]
    assert walk[:, :3, 3].norm(dim=1).max() < 1e-6 and -walk[-1, 1, 2] > math.sin(math.radians(45))
    settings_toggle = tab.page.locator("button:has(.tabler-icon-adjustments, .tabler-icon-arrow-back)")
    settings_toggle.click()
    tab.get_button("Reset View").click()
    settings_toggle.click()
    tab.wait_for_new_view()
    assert_close(tab.save_walk()[-1], IDENTITY)


def test_number_boxes_sliders_and_buttons(open_tab):
    tab = open_tab()
    for typed, expected in [("999", "16"), ("0", "1"), ("2.5", "2")]:
        tab.type_number(tab.window, typed)
        tab.wait_for_new_view()
        assert tab.window.input_value() == expected

    tab.page.get_by_role("slider").nth(1).focus()
    tab.hold_key("ArrowRight")
    assert tab.window.input_value() == "2" and tab.save_walk(click_count=2)[-1, 0, 2] > 0.01
    first_number = int(tab.saved_directory.name)
    tab.click_button("Clear the walk")
    assert len(tab.save_walk()) == 1 and int(tab.saved_directory.name) == first_number + 1

    tab.type_number(tab.steps, "9999")
    tab.page.wait_for_function("document.querySelector('input:disabled').value.startsWith('rendering')")
    tab.wait_for_new_view()
    assert tab.steps.input_value() == "50"


def test_each_tab_keeps_its_own_walk_through_a_reload_and_a_phone_shows_the_whole_image(open_tab):
    desktop = open_tab()
    desktop.type_number(desktop.window, "2")
    desktop.wait_for_new_view()
    desktop.drag_mouse(-40)
    desktop_walk = desktop.save_walk()
    desktop_image = desktop.capture_image()

    phone = open_tab(390, 800)
    assert_close(phone.save_walk(), IDENTITY[None])
    phone_image = phone.capture_image()
    assert phone.find_image_rows().size == pytest.approx(390, abs=8)  # a black margin parts it from the panel
    devtools = phone.page.context.new_cdp_session(phone.page)
    for event, offset in [("touchStart", 20), ("touchMove", 60), ("touchMove", 100)]:  # a pinch
        points = [{"x": 195 + sign * offset, "y": 200, "id": sign + 1} for sign in (-1, 1)]
        devtools.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    phone.wait_for_new_view()
    phone_walk = phone.save_walk()
    assert phone_walk[-1, 2, 3] > 0.1 and compute_difference(phone.capture_image(), phone_image) > 5

    for tab, walk in [(desktop, desktop_walk), (phone, phone_walk)]:
        tab.reload_page()
        assert tab.save_walk().equal(walk)
    assert compute_difference(desktop.capture_image(), desktop_image) < 0.5
    assert desktop.window.input_value() == "2" != phone.window.input_value()
