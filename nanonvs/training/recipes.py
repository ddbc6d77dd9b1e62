"""How each network is trained at each size. Every field is also a flag of train.py."""

from dataclasses import dataclass, field, replace
from typing import Any

MAX_STEPS = 10**9


def _define_flag(default: Any, help: str, low: float = 0, high: float = 1) -> Any:
    return field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass(frozen=True)
class Recipe:
    """The defaults are CausNVS's section 4 and Appendix A. A stored run that lacks a field also gets its default."""

    steps: int = _define_flag(150_000, "total steps; raise it to extend a run", 1, MAX_STEPS)
    batch: int = _define_flag(128, "clips per step, over all devices", 1, 65_536)
    micro_batch: int = _define_flag(1, "most clips that a device takes at once; the rest accumulates", 1, 4096)
    recompute: bool = _define_flag(False, "activation checkpointing: keep only each block's input, and run it twice")
    # The examples
    size: int = _define_flag(256, "width of the training images", 16, 4096)
    height: int = _define_flag(0, "their height; 0 for square", 0, 4096)
    crop: int = _define_flag(0, "side of CausNVS's random crops; 0 for whole images", 0, 4096)
    frames: int = _define_flag(8, "views per clip; for MetaView, pairs per clip", 1, 128)
    span: int = _define_flag(0, "longest segment that a clip's views come from, in frames; 0 for no limit", 0, 10**6)
    window: int = _define_flag(7, "earlier frames that a frame attends to", 1, 127)
    overlap: float = _define_flag(0.0, "smallest fraction of the source that the target sees, in MetaView's pairs")
    clean_context: bool = _define_flag(False, "make early frames likely to be context, in place of uniform timesteps")
    streaming_order: bool = _define_flag(False, "order each clip as clean inputs, generated views, then noisy targets")
    widen: bool = _define_flag(False, "draw more clips that start with their outermost frames, or that repeat a pose")
    scale_jitter: float = _define_flag(0.0, "standard deviation of the log of a clip's scale", 0, 2)
    # The synthetic data set
    rooms: int = _define_flag(65_000, "procedural rooms", 1, 10**7)
    rough: bool = _define_flag(False, "rooms with untextured walls, thin objects and a changing exposure")
    furnished: bool = _define_flag(False, "a mix of furnished rooms and rough ones")
    pool_side: int = _define_flag(0, "render furnished rooms once, at this size, into a pool; 0 for no pool", 0, 1024)
    wide_every: int = _define_flag(0, "from the pool, draw 16:9 images in every n-th step; 0 for never", 0, 1000)
    interpolation: float = _define_flag(0.0, "from the pool, the fraction of clips with targets between two inputs")
    # The loss
    huber: float = _define_flag(0.0, "a token's error counts linearly above this size; 0 for the squared error", 0, 100)
    pixel_weight: float = _define_flag(0.0, "weight of a loss on the decoded images, for --arch paper", 0, 1000)
    perceptual_weight: float = _define_flag(0.0, "weight of a loss on VGG-16 features; needs the hub extra", 0, 1000)
    auxiliary_weight: float = _define_flag(1.0, "factor on the supervision of depth or of attention", 0, 1000)
    teacher_forcing: float = _define_flag(0.0, "fraction of clips whose rendering layers get the true depth")
    texture_weighting: bool = _define_flag(False, "weight the sweep's depth loss by the image's local contrast")
    # The optimizer
    train_backbone: bool = _define_flag(False, "train MetaView's backbone together with its adapter")
    lr: float = _define_flag(1e-4, "learning rate", 1e-12, 1)
    warmup: int = _define_flag(1000, "steps of linear warm-up", 0, MAX_STEPS)
    muon: bool = _define_flag(False, "Muon for hidden weights, in place of Adam")
    weight_decay: float = _define_flag(0.0, "decoupled weight decay")
    clip: float = _define_flag(0.0, "largest gradient norm; 0 for no clipping", 0, 10**6)
    ema: float = _define_flag(0.9999, "decay of the averaged weights, which sampling uses", 0, 0.999999)
    ema_warmup: int = _define_flag(0, "keep that decay below step / (step + this), to forget initial weights", 0, 10**6)
    # Reporting
    log_every: int = _define_flag(10, "steps between lines of log.jsonl", 1, MAX_STEPS)
    save_every: int = _define_flag(1000, "steps between checkpoints, each with a validation", 1, MAX_STEPS)
    validate: int = _define_flag(32, "held-out examples in a validation; 0 for none", 0, 1024)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.size, self.height or self.size

    @property
    def crop_size(self) -> tuple[int, int]:
        width, height = (min(side, self.crop or side) for side in self.image_size)
        return width, height


# These change how a run is carried out, not what a step computes, so they may change when it resumes.
MUTABLE_ON_RESUME = ("steps", "micro_batch", "recompute", "log_every", "save_every", "validate")
# For weights that are trained already. Their EMA has no warm-up, so a short run stays near them.
FINE_TUNING: dict[str, Any] = {"lr": 1e-4, "warmup": 100, "weight_decay": 0.0, "ema_warmup": 0}

_SMALL = Recipe(
    steps=12_000, batch=4, micro_batch=128, size=128, span=150, overlap=0.3, scale_jitter=0.2, rough=True,
    lr=3e-3, warmup=50, muon=True, weight_decay=0.03, clip=1.0, ema=0.995, ema_warmup=9, save_every=200, validate=12,
)  # fmt: skip
_POOL = replace(_SMALL, furnished=True, pool_side=128, rooms=2000)
_CAUSNVS = replace(
    _POOL, batch=3, crop=64, frames=5, streaming_order=True, widen=True, interpolation=0.9, teacher_forcing=0.7,
    huber=0.1, pixel_weight=5.0, auxiliary_weight=3.0, lr=1.5e-3, warmup=20,
)  # fmt: skip
_METAVIEW = replace(_POOL, frames=1, wide_every=4, pixel_weight=5.0, auxiliary_weight=0.4, train_backbone=True, lr=2e-3)
_SWEEP = replace(_POOL, steps=6000, frames=5, window=4, pool_side=256, auxiliary_weight=4.0, texture_weighting=True)
# The authors' optimizer settings. They publish no batch size or step count, so those are CausNVS's.
_PAPER_METAVIEW = Recipe(recompute=True, size=960, height=528, frames=1, warmup=5, weight_decay=0.01, clip=5.0, ema=0.0)


def _add_tiny_preset(small: Recipe, **presets: Recipe) -> dict[str, Recipe]:
    tiny = replace(
        small, steps=40, batch=4, size=32, crop=0, rooms=4, pool_side=32 * bool(small.pool_side), wide_every=0,
        lr=1e-2, warmup=5, weight_decay=0.03, ema=0.9, validate=4,
    )  # fmt: skip
    return {"tiny": tiny, "small": small, **presets}


RECIPES = {  # by an architecture's task, and by --preset
    "causnvs": _add_tiny_preset(_CAUSNVS, paper=Recipe()),
    "metaview": _add_tiny_preset(_METAVIEW, paper=_PAPER_METAVIEW),
    "sweep": _add_tiny_preset(_SWEEP),
    "projection": _add_tiny_preset(replace(_SMALL, crop=64, frames=4, window=3)),
    "metaview-projection": _add_tiny_preset(replace(_SMALL, steps=4000, frames=1, train_backbone=True, lr=2e-3)),
    "vae": _add_tiny_preset(
        replace(_SMALL, steps=3500, size=32, frames=3, lr=1.5e-3), paper=Recipe(frames=1, micro_batch=4)
    ),
    "depth": _add_tiny_preset(replace(_POOL, steps=1000, batch=8, frames=4, wide_every=4, lr=2e-3)),
}


def compute_learning_rate(recipe: Recipe, step: int, cooldowns: list[list[int]]) -> float:
    """Warm up, stay constant, and fall to zero over a cooldown's steps. It does not depend on the run's length.

    A run that continues after a cooldown warms up again.
    """
    start = max((last for _, last in cooldowns if last < step), default=0)
    rate = recipe.lr * min(1, (step - start) / max(recipe.warmup, 1))
    for first, last in cooldowns:
        if first < step <= last:
            rate *= (last + 1 - step) / (last - first)
    return rate


def compute_ema_decay(recipe: Recipe, step: int) -> float:
    return min(recipe.ema, step / (step + recipe.ema_warmup))
