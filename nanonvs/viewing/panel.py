"""One tab's page: viser's widgets, the image behind them, and the script that replaces viser's camera controls."""

import base64
import html
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nanonvs.viewing.session import MAP_WIDTH, WINDOW_COLOUR, Session, Settings

RESET = "Reset"
SAVE = "Save the walk"
CLEAR = "Clear the walk"
BUTTON_HINTS = {
    RESET: "Go to the first photo, and empty the cache of generated views. The walk is kept.",
    SAVE: None,
    CLEAR: "Discard this tab's recorded views, and start a new walk from here.",
}
HELP = "**Drag** or use the **arrows** to turn. **Scroll** or **W S** to walk. **Right-drag** or **A D Q E** to slide."
LEGEND = "Cameras from above. Blue: photos. Grey: generated. Orange: attended to. Black: you."
PHONE_PANEL_FRACTION = 0.4  # of the window's height
THUMBNAIL_SELECTOR = "div:has(> #photos) + * button"  # viser's buttons take no image, so CSS sets their background
STYLE = f"""
{THUMBNAIL_SELECTOR} {{ flex: none !important; min-width: 0 !important; width: 44px; height: 44px; padding: 0;
    border: 0; background-size: cover; color: white; text-shadow: 0 0 3px black; }}
div:has(> #photos) + * {{ max-height: 160px; overflow-y: auto; }}
div:has(> #photos) + * div:has(> p > label) {{ display: none; }}
#saved {{ margin: 0 0.7em 0.5em; font-size: 0.8em; overflow-wrap: anywhere; }}
[style*="max-height: 60%"] {{ max-height: {PHONE_PANEL_FRACTION:.0%} !important; }}
"""


def build_style(session: Session) -> str:
    rules = [STYLE]
    for i in range(len(session.inputs)):
        session.thumbnails[i].save(file := io.BytesIO(), "jpeg")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        rules.append(f"{THUMBNAIL_SELECTOR}:nth-of-type({i + 1}) {{ background-image: url({url}); }}")
    return "".join(rules)


def letterbox_image(image: Image.Image, aspect: float, is_phone: bool) -> np.ndarray:
    """Pad `image` to the canvas's `aspect` ratio. On a phone, it stays above the panel."""
    aspect = min(max(aspect, 0.2), 5)
    visible_fraction = 1 - PHONE_PANEL_FRACTION * is_phone
    height = max(image.height / visible_fraction, image.width / aspect)
    canvas = Image.new("RGB", (round(height * aspect), round(height)))
    canvas.paste(image, ((canvas.width - image.width) // 2, round((visible_fraction * height - image.height) / 2)))
    return np.asarray(canvas)


class Panel:
    """`on_message` receives every event from the page as a dict, on viser's event loop.

    The callbacks are `async`, because viser runs those in the order of the browser's messages.
    """

    def __init__(self, client: Any, session: Session, token: str, on_message: Callable[[dict[str, Any]], None]) -> None:
        def create_callback(build_message: Callable[[Any], dict[str, Any]]) -> Callable:
            async def forward_event(event: Any) -> None:
                on_message(build_message(event))

            return forward_event

        self.client = client
        gui = client.gui
        self.channel = gui.add_text("", "", visible=False)
        self.channel.on_update(create_callback(lambda event: json.loads(event.target.value)))
        script = Path(__file__).with_name("controls.js").read_text("utf-8")
        script += f"installControls({self.channel._impl.uuid!r}, {token!r});"
        gui.add_html(f'<style onload="{html.escape(script)}">{build_style(session)}</style>')  # <script> would not run

        self.status = gui.add_text("Status", "", disabled=True)
        gui.add_markdown(f"{HELP} **Click a photo** to go there.")
        self.outlines = gui.add_html('<span id="photos"></span>')
        self.thumbnails = gui.add_button_group("", [str(frame) for frame in session.inputs])
        self.thumbnails.on_click(create_callback(lambda event: {"frame": int(event.target.value)}))

        steps, window = session.defaults
        self.steps = gui.add_slider("Steps", 1, max(50, steps), 1.0, steps)
        max_window = min(max(16, window), session.max_window)
        self.window = gui.add_slider("Window", 1, max_window, 1.0, window, visible=max_window > 1)
        for slider in (self.steps, self.window):
            slider.precision = 1  # at 0 the number box drops the decimal point, and reads 2.5 as 25
            slider.on_update(create_callback(lambda _: {}))
        client.camera.on_update(create_callback(lambda _: {}))  # its aspect ratio follows the window

        self.buttons = {label: gui.add_button(label, hint=hint) for label, hint in BUTTON_HINTS.items()}
        for button in self.buttons.values():
            button.on_click(create_callback(lambda event: {"command": event.target.label}))
        self.message = gui.add_html("")
        self.map = gui.add_image(np.full((1, MAP_WIDTH, 3), 255, np.uint8), format="png")
        gui.add_markdown(LEGEND)

    def read_settings(self) -> Settings:
        """A number box accepts any number, so the value in use is written back to it."""
        sliders = self.steps, self.window
        settings = Settings(*(int(min(max(slider.value, slider.min), slider.max)) for slider in sliders))
        for slider, value in zip(sliders, settings, strict=True):
            if slider.value != value:
                slider.value = value
        return settings

    def show_image(self, image: Image.Image, aspect: float, is_phone: bool) -> None:
        self.client.scene.set_background_image(letterbox_image(image, aspect, is_phone), jpeg_quality=92)
        self.client.flush()

    def show_window(self, window: list[int], camera_map: Image.Image) -> None:
        self.map.image = np.asarray(camera_map)
        selectors = ", ".join(f"{THUMBNAIL_SELECTOR}:nth-of-type({index + 1})" for index in window)
        self.outlines.content = f'<style id="photos">{selectors} {{ outline: 2px solid {WINDOW_COLOUR}; }}</style>'

    def show_message(self, text: str) -> None:
        self.message.content = f'<p id="saved">{html.escape(text)}</p>'
