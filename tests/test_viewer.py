"""The viewer's logic and its socket. test_browser.py tests the page."""

import asyncio
import itertools
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_close, read_output_images, write_room_directory
from PIL import Image

import viewer
from nanonvs.scenes.layouts import open_scene
from nanonvs.viewing.first_person import MAX_PITCH, FirstPersonCamera, Motion
from nanonvs.viewing.panel import CLEAR, RESET, SAVE
from nanonvs.viewing.server import Viewer, create_private_server
from nanonvs.viewing.session import Cancelled, Settings

SCENE_DEPTH = 3.0


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    return write_room_directory(tmp_path_factory.mktemp("viewer") / "scene", views=9, side=32)


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("viser")
    yield (server := create_private_server("127.0.0.1", 0))
    server.stop()


@pytest.fixture
def open_session(scene_directory, tmp_path):
    def open_session(*flags):
        flags = flags or ["--inputs", 0, 4, 8, "--trust-poses"]
        common = ["--scene", scene_directory, "--scale", SCENE_DEPTH, "--size", 32, "--out", tmp_path]
        return viewer.open_session(viewer.parse_args([str(flag) for flag in [*common, *flags]]))

    return open_session


class HeadlessViewer(Viewer):
    """Its tabs have viser's widgets, but no browser."""

    def __init__(self, server, session, save):
        super().__init__(session, server, save)
        self.server = server
        self.client_ids = itertools.count()

    def open_tab(self, previous=None):
        camera = SimpleNamespace(aspect=1.5, on_update=lambda _: None)
        client = SimpleNamespace(client_id=next(self.client_ids), camera=camera, gui=self.server.gui)
        client.scene = SimpleNamespace(set_background_image=lambda image, **_: setattr(client, "background", image))
        client.flush = lambda: None
        asyncio.run(self._connect_tab(client))
        tab = self.open_tabs[client.client_id]
        self.send_messages(tab, {"previous_token": previous and previous.token})
        return tab

    def close_tab(self, tab):
        asyncio.run(self._disconnect_tab(tab.panel.client))

    def send_messages(self, tab, *messages):
        """Deliver all of them, and then serve until idle. Drafts stay drafts."""
        for message in messages:
            tab.handle_message(message)
        while self.has_work.is_set():
            self.serve_once()


@pytest.fixture
def app(server, open_session):
    return HeadlessViewer(server, *open_session())


@pytest.fixture
def drafting_app(server, open_session, monkeypatch):
    monkeypatch.setattr(viewer, "DRAFT_SIDE", 16)
    monkeypatch.setattr("nanonvs.viewing.tab.DRAFT_TIMEOUT", math.inf)
    return HeadlessViewer(server, *open_session())


def move_right(distance):
    return {"motion": {"right": distance}}


def set_slider(slider, value):
    """As the browser does, without validation."""
    slider._impl.value = value


def list_offsets(tab):
    """How far right of the first input each recorded view is, in scene depths."""
    origin = tab.session.poses[0]
    return [round(float((view.c2w - origin)[:3, 3] @ origin[:3, 0]) / SCENE_DEPTH, 6) for view in tab.recording]


def test_thumbnails_follow_cache_eviction_and_a_walk_saves_as_a_scene(server, open_session, scene_directory, tmp_path):
    app = HeadlessViewer(server, *open_session("--inputs", 0, 8, "--capacity", 5, "--context-level", 500))
    session = app.session
    poses = open_scene(scene_directory).c2w[1:8]
    images, windows = zip(*(session.render_view(c2w, Settings(1, 4)) for c2w in poses), strict=True)
    assert len(windows[-1]) == 4 and {0, 1} <= set(windows[-1])
    assert sorted(session.get_generated_poses()) == [2, 3, 4]
    for entry, c2w in session.get_generated_poses().items():
        assert session.thumbnails[entry] == images[(poses == c2w).all((1, 2)).int().argmax()].resize((64, 64))
    assert [app.save(list(map(session.build_camera, poses)), images).parent.name for _ in range(2)] == ["1", "2"]
    assert_close(open_scene(tmp_path / "2").c2w, poses, 1e-9)
    assert (read_output_images(tmp_path / "2") == np.stack(images)).all()

    tab = app.open_tab()
    assert len(tab.frame.window) == 4
    app.send_messages(tab, {"command": RESET})
    assert sorted(tab.frame.window) == [0, 1] and len(tab.recording) == 2


def test_only_the_latest_pose_is_rendered(app):
    tab = app.open_tab()
    app.send_messages(tab, *[move_right(0.025)] * 4)
    assert list_offsets(tab) == [0, 0.1]


def test_drafts_are_saved_at_full_size_with_the_settings_they_were_walked_with(drafting_app, tmp_path, monkeypatch):
    app = drafting_app
    tab = app.open_tab()
    app.send_messages(tab, move_right(0.2))
    set_slider(tab.panel.window, 1)
    app.send_messages(tab, {})
    assert tab.frame.image.size == (16, 16)
    monkeypatch.setattr("nanonvs.viewing.tab.DRAFT_TIMEOUT", 0)
    app.serve_once()
    assert tab.frame.image.size == (32, 32)

    app.send_messages(tab, {"command": SAVE})
    saved = read_output_images(tmp_path / "1")
    assert len(saved) == 3 and (saved[2] == tab.frame.image).all()
    walked, narrow = (
        abs(saved[1] - app.session.render_view(tab.recording[1].c2w, settings)[0]).mean()
        for settings in (app.session.defaults, tab.panel.read_settings())
    )
    assert walked < 1 < narrow


def test_a_reload_keeps_each_tabs_walk_camera_and_settings(app):
    first, second = app.open_tab(), app.open_tab()
    set_slider(first.panel.window, 2)
    app.send_messages(first, move_right(0.1))
    app.send_messages(second, move_right(-0.1))
    app.close_tab(first)
    app.close_tab(second)
    assert list_offsets(app.open_tab()) == [0]
    first, second = app.open_tab(first), app.open_tab(second)
    assert (list_offsets(first), list_offsets(second)) == ([0, 0.1], [0, -0.1])
    assert first.panel.read_settings().window == 2 and second.panel.read_settings() == app.session.defaults
    assert first.panel.client.background.any()

    duplicate = app.open_tab(first)
    app.send_messages(duplicate, move_right(0.1))
    assert (list_offsets(first), list_offsets(duplicate)) == ([0, 0.1], [0, 0.1, 0.2])


def test_clearing_starts_a_walk_at_the_current_view_after_a_pending_save(app, tmp_path):
    tab = app.open_tab()
    app.send_messages(tab, move_right(0.1), {"command": SAVE}, {"command": CLEAR})
    assert list_offsets(tab) == [0.1] and len(read_output_images(tmp_path / "1")) == 2


def test_an_unchanged_walk_is_saved_again_only_if_its_result_is_gone(app, tmp_path):
    tab = app.open_tab()
    app.send_messages(tab, {"command": SAVE}, {"command": SAVE})
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    shutil.rmtree(tmp_path / "1")
    app.send_messages(tab, {"command": SAVE})
    app.send_messages(tab, move_right(0.1), {"command": SAVE})
    assert [len(read_output_images(tmp_path / name)) for name in "12"] == [1, 2]


def test_a_save_finishes_after_its_tab_closes(drafting_app, tmp_path):
    tab = drafting_app.open_tab()
    drafting_app.send_messages(tab, move_right(0.1))
    tab.handle_message({"command": SAVE})
    drafting_app.close_tab(tab)
    drafting_app.send_messages(tab)
    assert read_output_images(tmp_path / "1").shape == (2, 32, 32, 3)


@pytest.mark.parametrize("event", ["close", "settings"])
def test_an_image_that_is_no_longer_needed_is_cancelled_between_steps(app, event):
    tab = app.open_tab()
    calls = []

    def interrupt_second_step(*_):
        calls.append(None)
        if len(calls) == 2 and event == "close":
            app.close_tab(tab)
        elif len(calls) == 2:
            set_slider(tab.panel.steps, app.session.defaults.steps)
            tab.handle_message({})

    app.session.model.rollout.unet.register_forward_hook(interrupt_second_step)
    set_slider(tab.panel.steps, 50)
    app.send_messages(tab, {})
    assert len(calls) == 2 and len(tab.recording) == 1
    assert event == "close" or tab.panel.status.value.startswith("view 1")


def test_metaview_walks_around_one_photo(server, open_session, scene_directory, tmp_path, capsys):
    photo = scene_directory / "images/000.png"
    app = HeadlessViewer(server, *open_session("--model", "metaview", "--scene", photo))
    assert "MetaView" in capsys.readouterr().out
    tab = app.open_tab()
    set_slider(tab.panel.steps, 2)
    app.send_messages(tab, {"motion": {"yaw": 0.3}}, {"command": SAVE})
    assert app.session.model.steps == 2 and not tab.panel.window.visible
    at_photo, turned = (abs(image - Image.open(photo)).mean() for image in read_output_images(tmp_path / "1"))
    assert at_photo < turned
    with pytest.raises(Cancelled):
        app.session.render_view(app.session.poses[0], app.session.defaults, is_cancelled=lambda: True)


def test_typed_numbers_are_clamped_to_whole_numbers_in_range(server, open_session):
    app = HeadlessViewer(server, *open_session("--inputs", 0, 8, "--capacity", 5))
    tab = app.open_tab()
    for typed, expected in [(0, (1, 1)), (-3, (1, 1)), (1e9, (50, 5)), (2.5, (2, 2))]:
        set_slider(tab.panel.steps, typed)
        set_slider(tab.panel.window, typed)
        assert tab.panel.read_settings() == (tab.panel.steps.value, tab.panel.window.value) == expected
    app.send_messages(tab, {})
    assert (app.session.model.steps, app.session.model.window) == (2, 2)


def test_only_a_phone_has_the_image_above_the_panel(app):
    tab = app.open_tab()
    tab.panel.client.camera.aspect = 0.5
    for is_phone, first_row in [(False, 16), (True, 3)]:
        app.send_messages(tab, {"is_phone": is_phone})
        assert tab.panel.client.background.any((1, 2)).argmax() == first_row


def test_rotation_is_in_place_and_only_the_dolly_follows_the_pitch():
    camera = FirstPersonCamera(torch.eye(4).double()).apply_motion(Motion(yaw=math.pi / 2, pitch=10))
    assert not camera.position.any() and camera.pitch == MAX_PITCH
    assert_close(camera.apply_motion(Motion(forward=1)).position, torch.tensor([1, 0, 0]), 1e-9)
    upwards = torch.tensor([math.cos(MAX_PITCH), -math.sin(MAX_PITCH), 0])
    assert_close(camera.apply_motion(Motion(dolly=1)).position, upwards, 1e-6)


def test_another_origin_cannot_open_the_socket(server):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    address = f"127.0.0.1:{server.get_port()}"
    with connect(f"ws://{address}", origin=f"http://{address}", proxy=None):
        pass
    for origin in ("https://other.example", "http://localhost.other.example", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            connect(f"ws://{address}", origin=origin, proxy=None)
