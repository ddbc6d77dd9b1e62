"""CausNVS and MetaView from Python. `load` returns a model that has `observe` and `generate`."""

from camera import Camera
from nanonvs import metaview
from nanonvs.causnvs import Stream
from nanonvs.errors import Refusal
from nanonvs.inference import load
from nanonvs.scenes.layouts import open_scene

__all__ = ["Camera", "Refusal", "Stream", "load", "metaview", "open_scene"]
