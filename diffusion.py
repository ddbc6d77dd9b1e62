"""The two diffusion processes. CausNVS: timesteps, the loss of eq. (1), DDIM and the cached rollout. Then MetaView's.

In CausNVS a view at timestep t is z = α_t x + σ_t ε. Timesteps are integers: 0 is clean and T = TIMESTEPS the noisiest.
Of the network, this file uses only the call, `allocate_cache`, `read_cache` and `config`.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from attention import Clip, Grid, KVCache, Window
from model import UNet, UNetConfig, UNetOutput

TIMESTEPS = 1000


class Schedule(torch.nn.Module):
    table: Tensor  # [T + 1, 2]: α and σ
    input_timestep = 1  # at which an input image enters the cache: the lowest that `to_uniform_timesteps` trains

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        self.prediction = config.prediction
        alphas_cumprod = self.compute_alphas_cumprod()
        table = torch.stack([alphas_cumprod, 1 - alphas_cumprod], 1).sqrt()
        self.register_buffer("table", table.float(), persistent=False)

    def compute_alphas_cumprod(self) -> Tensor:
        """α² at timesteps 0 to TIMESTEPS. This is Stable Diffusion's, which is linear in √β."""
        first, last = self.config.betas
        beta = torch.linspace(first**0.5, last**0.5, TIMESTEPS, dtype=torch.float64) ** 2
        return torch.cat([beta.new_ones(1), (1 - beta).cumprod(0)])

    def get_coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """α and σ for timesteps [...], shaped to multiply latents [..., C, h, w]."""
        pair = self.table.index_select(0, t.flatten()).reshape(*t.shape, 1, 1, 1, 2)
        return pair[..., 0], pair[..., 1]

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self.get_coefficients(t)
        return alpha * x + sigma * noise

    def compute_target(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """What the network should predict: ε as in eq. (1), or v as some Stable Diffusion weights do."""
        alpha, sigma = self.get_coefficients(t)
        return noise if self.prediction == "epsilon" else alpha * noise - sigma * x

    def split_prediction(self, z: Tensor, prediction: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The estimates of x and ε that the prediction implies for z."""
        alpha, sigma = self.get_coefficients(t)
        if self.prediction == "epsilon":
            return (z - sigma * prediction) / alpha, prediction
        return alpha * z - sigma * prediction, sigma * z + alpha * prediction

    def ddim_step(self, z: Tensor, prediction: Tensor, t: Tensor, next_t: Tensor) -> Tensor:
        """Mix the predicted x and ε again at the next timestep (DDIM eq. 12, η = 0)."""
        x, noise = self.split_prediction(z, prediction, t)
        return self.add_noise(x, noise, next_t)


def get_ddim_timesteps(steps: int) -> Tensor:
    """`steps` + 1 timesteps, evenly spaced from T to 0."""
    return torch.linspace(TIMESTEPS, 0, steps + 1).round().long()


def to_uniform_timesteps(u: Tensor) -> Tensor:
    """Each frame's own timestep in training, from its own uniform number in [0, 1)."""
    return (u * TIMESTEPS).long() + 1


def build_training_mask(frames: int, causal: bool = True) -> Tensor:
    """[i, j]: whether frame i attends to another frame j. Every frame also attends to itself."""
    i, j = torch.arange(frames)[:, None], torch.arange(frames)
    return j < i if causal else j != i


def compute_causal_loss(
    unet: Callable, schedule: Schedule, x: Tensor, noise: Tensor, t: Tensor, cameras: Clip | Window
) -> tuple[Tensor, UNetOutput]:
    """Eq. (1) for each token [B, F, h, w], and the network's output. x and noise [B, F, C, h, w]; t [B, F]."""
    output = unet(schedule.add_noise(x, noise, t), t, cameras)
    return (output.prediction - schedule.compute_target(x, noise, t)).square().mean(2), output


class Rollout:
    """Autoregressive sampling of latents with a KV cache. Cameras are a float64 c2w and a normalized K on the host.

    Every tensor has a fixed shape and timesteps are tensors, so `wrap` (a compiler, or a function that closes
    an XLA graph) sees one graph for the denoising step and one for the cache pass, however long the rollout.
    """

    def __init__(
        self,
        unet: UNet,
        schedule: Schedule,
        grid: Grid,
        *,
        steps: int | None = None,
        window: int | None = None,
        fade: float | None = None,
        capacity: int = 64,
        context_timestep: int | None = None,
        guidance: float = 1.0,
        seed: int = 0,
        wrap: Callable[[Callable], Callable] = lambda function: function,
    ) -> None:
        self.unet = unet
        self.grid = grid
        self.device = next(unet.parameters()).device
        self.context_timestep = unet.config.context_timestep if context_timestep is None else context_timestep
        self.keeps_generated = self.context_timestep < TIMESTEPS  # at t = T a cached view would be pure noise
        self.fade = unet.config.fade if fade is None else fade
        self.guidance = guidance
        self.schedule = schedule.to(self.device)
        self.configure(steps or unet.config.steps, window or unet.config.window)
        self.cache = KVCache(unet.allocate_cache(capacity, *grid))
        self.generator = torch.Generator().manual_seed(seed)  # on the host: the same noise on every device
        self.step, self.compute_kv = wrap(self._step), wrap(self._compute_kv)
        self.scene_scale = 1.0  # the scene's depth, in the unit of the poses

    def configure(self, steps: int, window: int) -> None:
        self.timesteps = [t.view(1, 1).to(self.device) for t in get_ddim_timesteps(steps)]
        self.window_size = window

    @torch.no_grad()
    def observe(self, x: Tensor, c2w: Tensor, K: Tensor) -> None:
        """Add an input image's latents [C, h, w] to the cache."""
        self._write_to_cache(x[None, None], c2w[None], K[None], *self.read_window(c2w[None], K[None]), is_input=True)

    def generate(self, c2w: Tensor, K: Tensor) -> Tensor:
        """Denoise a new view, add it to the cache, and return its latents [C, h, w]."""
        return self.generate_together(c2w[None], K[None])[0]

    @torch.no_grad()
    def generate_together(self, c2w: Tensor, K: Tensor) -> Tensor:
        """`generate` for F views at once, under the mask of training. They attend to each other while still noisy."""
        size = self.window_size if self.keeps_generated else len(self.cache.occupied)  # it cannot grow, so no padding
        window, context = self.read_window(c2w, K, min(size, self.window_size))
        step = partial(self.step, window=window, context=context)
        z = self.draw_noise(len(c2w))
        for t, next_t in pairwise(self.timesteps):
            z = step(z, t, next_t)
        if self.keeps_generated:
            self._write_to_cache(z, c2w, K, window, context, is_input=False)
        return z[0]

    def draw_noise(self, view_count: int) -> Tensor:
        shape = 1, view_count, self.unet.config.channels, *self.grid
        return torch.randn(shape, generator=self.generator).to(self.device)

    def read_window(self, c2w: Tensor, K: Tensor, size: int = 0) -> tuple[Window, list[Tensor]]:
        """Select each view's window, and encode its cached keys with the relative poses."""
        size = size or self.window_size
        groups = [(c2w, K)] if self.keeps_generated else zip(c2w[:, None], K[:, None], strict=True)  # or each alone
        parts = [
            self.cache.build_window(c, k, size, self.scene_scale, self.unet.config.causal, self.fade) for c, k in groups
        ]
        self.last_window = window = Window(*(torch.cat(t, 1).to(self.device) for t in zip(*parts, strict=True)))
        return window, self.unet.read_cache(self.cache.layers, window.select_slots(slice(size)), *self.grid)

    def _step(self, z: Tensor, t: Tensor, next_t: Tensor, window: Window, context: list[Tensor]) -> Tensor:
        if self.guidance == 1:
            prediction = self.unet(z, t, window, context).prediction
        else:  # the unconditional prediction has an empty window, like the first frame of a training clip
            windows = Window(*map(_duplicate_batch, window))._replace(valid=torch.cat([window.valid, 0 * window.valid]))
            output = self.unet(_duplicate_batch(z), _duplicate_batch(t), windows, list(map(_duplicate_batch, context)))
            conditional, unconditional = output.prediction.chunk(2)
            prediction = unconditional + self.guidance * (conditional - unconditional)
        return self.schedule.ddim_step(z, prediction, t, next_t)

    def _compute_kv(self, z: Tensor, t: Tensor, window: Window, context: list[Tensor]) -> list[Tensor]:
        return [kv[0] for kv in self.unet(z, t, window, context, predict=False).kv]

    def _write_to_cache(
        self, x: Tensor, c2w: Tensor, K: Tensor, window: Window, context: list[Tensor], is_input: bool
    ) -> None:
        """Compute the view's keys and values in one more pass, and store them. They never change afterwards.

        Noise conditioning augmentation: a generated view is stored with some noise, so later views rely on it less.
        """
        timestep = self.schedule.input_timestep if is_input else self.context_timestep
        t = torch.tensor([[timestep]]).to(self.device)
        z = x if is_input and timestep == 0 else self.schedule.add_noise(x, self.draw_noise(len(c2w)), t)
        layers = self.compute_kv(z, t, window, context)
        for i in range(len(c2w)):
            self.cache.write([kv[i : i + 1] for kv in layers], c2w[i], K[i], is_input, self.scene_scale)


def _duplicate_batch(t: Tensor) -> Tensor:
    return t.expand(2, *t.shape[1:])


# Flow matching, MetaView's process: x_σ = (1 - σ) x + σ ε, and the model predicts the velocity ε - x.

MIN_SIGMA = 0.02
# Qwen-Image's shift μ grows linearly with the number of tokens, through these two points.
BASE_TOKENS, BASE_SHIFT = 256, 0.5
MAX_TOKENS, MAX_SHIFT = 8192, 0.9


def get_sigmas(n: int, mu: float) -> Tensor:
    """n values of σ from 1 down to MIN_SIGMA. A larger shift μ puts more of them at high noise."""
    u = 1 - torch.arange(n, dtype=torch.float64) / n
    sigma = math.exp(mu) * u / (1 + (math.exp(mu) - 1) * u)
    return (1 - (1 - MIN_SIGMA) * (1 - sigma) / (1 - sigma[-1]) if n > 1 else sigma).float()


def get_sampling_sigmas(steps: int, token_count: int) -> Tensor:
    """`steps` + 1 values of σ that end at 0."""
    mu = BASE_SHIFT + (MAX_SHIFT - BASE_SHIFT) * (token_count - BASE_TOKENS) / (MAX_TOKENS - BASE_TOKENS)
    return torch.cat([get_sigmas(steps, mu), torch.zeros(1)])


def get_training_sigmas(mu: float) -> tuple[Tensor, Tensor]:
    """The values of σ that training draws from, and the loss's weight at each: a bell around σ = ½, 0 at σ = 1."""
    sigma = get_sigmas(TIMESTEPS, mu)
    bell = torch.exp(-2 * (sigma - 0.5) ** 2)
    return sigma, (bell - bell.min()) / (bell - bell.min()).mean()


def compute_flow_loss(
    mmdit: Callable, x: Tensor, noise: Tensor, sigma: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The loss, and the velocity and extras of `mmdit(x_σ, σ)`. x and noise [B, C, h, w]; σ and its weight [B]."""
    s = sigma[:, None, None, None]
    velocity, extras = mmdit((1 - s) * x + s * noise, sigma)
    return (weight * (velocity - (noise - x)).square().mean((1, 2, 3))).mean(), velocity, extras


def sample_euler(
    velocity: Callable, z: Tensor, schedule: Tensor, negative: Callable | None = None, guidance: float = 1
) -> Tensor:
    """From noise z [B, C, h, w] to latents, along a `schedule` of σ.

    `negative` is the model with an empty prompt and the same source and cameras.
    """
    on_device = [sigma.repeat(len(z)).to(z.device) for sigma in schedule]
    for sigma, next_sigma in pairwise(on_device):
        v = velocity(z, sigma)
        if negative is not None and guidance != 1:
            v = v + (guidance - 1) * (v - negative(z, sigma))  # v₋ + guidance (v₊ - v₋)
        z = z + (next_sigma - sigma)[:, None, None, None] * v
    return z
