"""Remake a figure of docs/figures with the bundled weights. (turn.png is from `scripts.ablations turn --rooms 2`.)

python -m scripts.figures flythrough.webp | pictures.jpg | viewer.jpg

viewer.jpg needs the `dev` extra and chromium.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw

import nanonvs
import sample
from nanonvs.cli import Parser
from nanonvs.errors import handle_command_errors, import_optional
from nanonvs.results import FPS
from nanonvs.synthetic.rooms import FIRST_HELD_OUT_SEED
from nanonvs.synthetic.walks import Walk

SIDE = 128
TILE_SIDE, TITLE_HEIGHT = 160, 24
BRIGHT_WALKS = (1223, 1361, 1046)  # held out, and chosen by their photos alone
INPUT_FRAMES, TARGET_FRAME = (2, 6), 4  # of 9


def draw_flythrough(path: Path) -> None:
    with TemporaryDirectory() as directory:
        sample.main(["--out", directory])
        first, *rest = (Image.open(file).convert("RGB") for file in sorted(Path(directory).glob("images/*")))
    first.save(path, save_all=True, append_images=rest, duration=round(1000 / FPS), quality=80)


def draw_model_comparison(path: Path) -> None:
    """Each model's view halfway between two inputs. MetaView gets only the first, and its depth."""
    models = {
        "Our sweep (default)": nanonvs.load(size=SIDE),
        "CausNVS": nanonvs.load(size=SIDE, encoding="cape"),
        "MetaView": nanonvs.load(size=SIDE, model="metaview"),
    }
    titles = ["Input 1", "Input 2", "Ground truth", *models]
    sheet = Image.new("RGB", (len(titles) * TILE_SIDE, TITLE_HEIGHT + len(BRIGHT_WALKS) * TILE_SIDE), "white")
    for row, seed in enumerate(BRIGHT_WALKS):
        scene = Walk(FIRST_HELD_OUT_SEED + seed, views=9).to_scene(SIDE)
        tiles = list(scene.photos([*INPUT_FRAMES, TARGET_FRAME], None))
        for model in models.values():
            model.reset()
            if isinstance(model, nanonvs.Stream):
                model.observe(tiles[:2], list(map(scene.camera, INPUT_FRAMES)))
            else:
                model.observe(tiles[0], scene.camera(INPUT_FRAMES[0]), scene.depth(INPUT_FRAMES[0]))
            tiles.append(model.generate(scene.camera(TARGET_FRAME)))
        for column, tile in enumerate(tiles):
            sheet.paste(tile.resize((TILE_SIDE - 4,) * 2), (column * TILE_SIDE + 2, TITLE_HEIGHT + row * TILE_SIDE))
    for column, title in enumerate(titles):
        ImageDraw.Draw(sheet).text(((column + 0.5) * TILE_SIDE, 4), title, "black", anchor="ma", font_size=14)
    sheet.save(path, quality=90)


def capture_viewer(path: Path) -> None:
    """The viewer on the bundled scene, a short walk from its third photo."""
    sync_playwright = import_optional("playwright.sync_api", "dev").sync_playwright
    command = [sys.executable, "-m", "viewer", "--port", "0"]
    with sync_playwright() as playwright, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(m[1] for line in server.stdout or () if (m := re.match(r"open (\S+);", line)))
            flags = ["--enable-unsafe-swiftshader", "--disable-background-networking"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": 1100, "height": 720})
            page.set_default_timeout(180_000)
            page.route(lambda url: url.startswith("http") and not url.startswith(address), lambda route: route.abort())
            page.goto(address)
            page.get_by_role("button", name="2", exact=True).click()
            page.keyboard.press("w", delay=300)
            page.wait_for_function(r"/^view [2-9]/.test(document.querySelector('input:disabled').value)")
            page.add_style_tag(content=".mantine-Notifications-root { display: none; }")  # the software WebGL notice
            page.wait_for_timeout(3000)
            page.screenshot(path=path, quality=85)
        finally:
            server.kill()


FIGURES = {"flythrough.webp": draw_flythrough, "pictures.jpg": draw_model_comparison, "viewer.jpg": capture_viewer}


@handle_command_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("figure", choices=list(FIGURES))
    parser.add_argument("--out", type=Path, default=Path("docs/figures"), help="the figure's directory")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    FIGURES[args.figure](args.out / args.figure)


if __name__ == "__main__":
    main()
