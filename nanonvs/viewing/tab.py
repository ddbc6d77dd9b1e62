"""One browser tab's camera, settings and recorded walk.

`handle_message` runs on viser's event loop and only updates state. `process_updates` runs the model on the main thread,
for the latest camera, so poses never queue.
"""

import io
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from camera import Camera, compute_pose_distance
from nanonvs.cli import format_count
from nanonvs.errors import Refusal
from nanonvs.viewing.first_person import FirstPersonCamera, Motion
from nanonvs.viewing.panel import CLEAR, RESET, SAVE, Panel
from nanonvs.viewing.session import Cancelled, Session, Settings

MAX_RECORDED_VIEWS = 2000
DRAFT_TIMEOUT = 0.15  # seconds after which a draft is replaced by the full-size image
MIN_POSE_DISTANCE = 5e-4  # smaller moves render no new view

SaveFunction = Callable[[list[Camera], Iterable[Image.Image]], Path]


@dataclass(eq=False)
class RecordedView:
    c2w: Tensor
    settings: Settings
    png: bytes = b""  # empty if the view was only drafted

    def store_image(self, image: Image.Image) -> None:
        image.save(file := io.BytesIO(), "png", compress_level=1)
        self.png = file.getvalue()


class Frame(NamedTuple):
    """What a tab displays."""

    view: RecordedView
    image: Image.Image
    window: list[int]
    status: str
    draft_time: float | None  # by `time.perf_counter`; None for a full-size image


class Tab:
    """`find_tab` looks a tab up by its token. `wake` schedules a call of `process_updates`."""

    def __init__(
        self,
        client: Any,
        session: Session,
        save: SaveFunction,
        find_tab: Callable[[str | None], "Tab | None"],
        wake: Callable[[], None],
    ) -> None:
        self.session = session
        self.save = save
        self.find_tab = find_tab
        self.wake = wake
        self.token = secrets.token_hex(8)
        self.is_active = False  # from the page's first message until it disconnects
        self.is_phone = False
        self.camera = FirstPersonCamera(session.poses[0])
        self.recording = deque[RecordedView](maxlen=MAX_RECORDED_VIEWS)
        self.frame: Frame | None = None
        self.displayed_layout: tuple[float, bool] | None = None  # the aspect ratio and `is_phone`
        self.commands = deque[str]()
        self.save_jobs = deque[Iterator[bool]]()
        self.last_save: tuple[RecordedView, Path] | None = None  # the walk's last view, and the result
        self.panel = Panel(client, session, self.token, self.handle_message)

    def handle_message(self, message: dict[str, Any]) -> None:
        self.is_phone = message.get("is_phone", self.is_phone)
        match message:
            case {"previous_token": token}:
                if previous := self.find_tab(token):
                    self._copy_state(previous)
                self.is_active = True
            case {"motion": motion}:
                self.camera = self.camera.apply_motion(Motion(**motion))
            case {"frame": frame}:
                self.camera = FirstPersonCamera(self.session.poses[self.session.inputs.index(frame)])
            case {"command": command}:
                if command == RESET:
                    self.camera = FirstPersonCamera(self.session.poses[0])
                self.commands.append(command)
        self.wake()

    def _copy_state(self, previous: "Tab") -> None:
        """Continue from the connection that this browser tab had before a reload, or from the tab it duplicates."""
        self.camera = previous.camera
        self.recording = previous.recording.copy()
        self.frame = previous.frame
        self.last_save = previous.last_save
        self.panel.steps.value, self.panel.window.value = previous.panel.read_settings()

    def process_updates(self) -> None:
        """Run at most one command, one displayed image and one image of a save, so that tabs take turns."""
        command = self.commands.popleft() if self.commands else None
        if command == RESET:
            self.session.evict_generated_views()
            self.frame = None
        elif command == CLEAR:
            self.recording.clear()
            self.frame = None
        if self.is_active:
            with suppress(Cancelled):
                self._update_frame()
        if command == SAVE and self.recording:
            self.save_jobs.append(self._save_views(list(self.recording)))
        if self.save_jobs and not next(self.save_jobs[0], False):
            self.save_jobs.popleft()
        if self.commands or self.save_jobs:
            self.wake()

    def _is_current(self, view: RecordedView) -> bool:
        scene_depth = self.session.scene_depth
        distance = compute_pose_distance(self.camera.compute_c2w(scene_depth), view.c2w, scene_depth)
        return bool(distance < MIN_POSE_DISTANCE) and view.settings == self.panel.read_settings()

    def _update_frame(self) -> None:
        frame = self.frame
        if not (frame and self._is_current(frame.view)):
            view = RecordedView(self.camera.compute_c2w(self.session.scene_depth), self.panel.read_settings())
            self._render_frame(view, is_new=True)
        elif frame.draft_time and time.perf_counter() - frame.draft_time > DRAFT_TIMEOUT:
            self._render_frame(frame.view, is_new=False)
        if self.frame and self.displayed_layout != (layout := (self.panel.client.camera.aspect, self.is_phone)):
            self.displayed_layout = layout
            self.panel.show_image(self.frame.image, *layout)
            self.panel.show_window(self.frame.window, self.session.draw_map(self.frame.view.c2w, self.frame.window))
            self.panel.status.value = self.frame.status

    def _render_frame(self, view: RecordedView, is_new: bool) -> None:
        """Render a new view, as a draft if the session has a draft model, or replace a draft."""

        def is_cancelled() -> bool:
            # Motion does not cancel a new view, or a moving camera would never get one.
            is_needed = view.settings == self.panel.read_settings() if is_new else self._is_current(view)
            return not (self.is_active and is_needed)

        is_draft = is_new and self.session.draft_model is not None
        self.panel.status.value = "rendering…"
        self.displayed_layout = None
        start = time.perf_counter()
        image, window = self.session.render_view(view.c2w, view.settings, is_draft, is_cancelled)
        end = time.perf_counter()
        if not is_draft:
            view.store_image(image)
        if is_new:
            self.recording.append(view)
        status = f"{'draft' if is_draft else 'view'} {len(self.recording)}, {1000 * (end - start):.0f} ms"
        self.frame = Frame(view, image, window, status, end if is_draft else None)

    def _save_views(self, views: list[RecordedView]) -> Iterator[bool]:
        """Render each drafted view at full size with its own settings, yielding after each. Then write the result."""
        for i, view in enumerate(views):
            if not view.png:
                self.panel.show_message(f"Saving: view {i + 1} of {len(views)}…")
                view.store_image(self.session.render_view(view.c2w, view.settings)[0])
                yield True
        try:
            if not (self.last_save and self.last_save[0] is views[-1] and self.last_save[1].exists()):
                self.panel.show_message("Saving…")
                cameras = [self.session.build_camera(view.c2w) for view in views]
                images = (Image.open(io.BytesIO(view.png)) for view in views)
                self.last_save = views[-1], self.save(cameras, images).absolute()
            self.panel.show_message(f"Saved {format_count(len(views), 'view')}: {self.last_save[1]}")
        except (OSError, Refusal) as error:
            self.panel.show_message(f"Not saved: {error}")
