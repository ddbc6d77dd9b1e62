"""`SmallUNet`'s last stage, which inpaints the regions that frame attention finds in no context view.

CausNVS gets its image prior from Stable Diffusion. This stage replaces that prior: it is a denoiser without cameras or
context views, so it also trains on single images, at a fraction of the cost. It also sharpens regions that only
generated views cover, which would otherwise blur with each autoregressive step.
"""

from einops import repeat
from torch import Tensor, nn

from camera import get_pixel_centres
from nanonvs.models.layers import (
    PointwiseConv,
    ResidualBlock,
    SelfAttention,
    TimeEmbedding,
    UNetLevel,
    gaussian_blur,
    normalize_channels,
)


class Painter(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        w0, w1, w2 = widths
        self.time = TimeEmbedding()
        self.inputs = PointwiseConv(2 * channels + 3, w0, gain=1.5)
        bottom = UNetLevel(
            w1, w2, [layer_class(w2) for _ in range(3) for layer_class in (ResidualBlock, SelfAttention)]
        )
        middle = UNetLevel(w0, w1, [ResidualBlock(w1), bottom, ResidualBlock(w1), ResidualBlock(w1)])
        self.blocks = nn.ModuleList([ResidualBlock(w0), middle, ResidualBlock(w0), ResidualBlock(w0)])
        self.out = PointwiseConv(w0, 2 * channels, gain=0)

    def forward(
        self,
        z: Tensor,
        t: Tensor,
        alpha: Tensor,
        estimate: Tensor,
        visible: Tensor,
        mean_latent: Tensor,
        shallow: bool = False,
    ) -> Tensor:
        """Clean latents [N, C, h, w]: `estimate` sharpened where `visible` [N, 1, h, w] is 1, and inpainted elsewhere.

        z is at timesteps t [N], with signal coefficient `alpha` [N, 1, 1, 1]. `mean_latent` [N, C, 1, 1] approximates
        the scene's mean, the only conditioning of a view with no overlap. `shallow` skips the lowest UNet level.
        """
        h, w = z.shape[2:]
        prior = visible * estimate + (1 - visible) * mean_latent
        position = repeat(2 * get_pixel_centres(h, w, z) - 1, "(h w) c -> n c h w", n=len(z), h=h)
        # z keeps unit variance: at high noise, α z is too small to learn from, although it determines the layout.
        z = z - alpha * prior
        x = self.inputs(z, prior, 2 * visible - 1, position)
        time = self.time(t)
        for block in self.blocks:
            x = block(x, time, shallow) if isinstance(block, UNetLevel) else block(x, time)
        residual, skip_gain = self.out(normalize_channels(x)).float().chunk(2, 1)
        return prior + residual + (1 + skip_gain) * alpha**3 * z

    def predict_with_guidance(self, guidance: float, *inputs: Tensor) -> Tensor:
        """Autoguidance (Karras et al., arXiv 2406.02507): extrapolate from a weaker model's prediction.

        The shallow pass models edges but hardly whole objects, so guidance strengthens objects. The difference is
        high-pass filtered, to avoid oversaturated colours.
        """
        prediction = self(*inputs)
        if not guidance:
            return prediction
        difference = prediction - self(*inputs, shallow=True)
        return prediction + guidance * (difference - gaussian_blur(difference, 4))
