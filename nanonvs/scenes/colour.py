"""Every image to 8-bit sRGB, which the networks were trained on: 16-bit and float pixels, ICC profiles, and HDR."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from nanonvs.errors import Refusal

PQ, HLG = 16, 18  # transfer functions, by their numbers in ITU-T H.273
TO_SRGB_PRIMARIES = {  # of linear light, by the same standard's numbers
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
WHITE_NITS = 203  # HDR reference white (ITU-R BT.2408)
TONE_MAPPING_KNEE = 0.75  # light above this fraction of white is compressed, to leave room for highlights


def to_rgb(image: Image.Image) -> Image.Image:
    """Any image in sRGB. Transparency becomes white."""
    profile = image.info.get("icc_profile")
    nclx = image.info.get("nclx_profile")  # a HEIC photo's alternative to a profile
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these
        image = _convert_high_bit_depth(np.array(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _build_icc_transform(profile, image.mode)):
        return transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if nclx and is_hdr_or_wide_gamut(code := (nclx["transfer_characteristics"], nclx["color_primaries"])):
        return convert_signal_to_srgb(np.array(image, np.float32) / 255, *code)
    return image


def _convert_high_bit_depth(pixels: np.ndarray) -> Image.Image:
    """No tag says which value is white, so only the usual ranges are taken."""
    maximum = float(np.nanmax(pixels, initial=0))
    if pixels.dtype.kind != "f" and maximum < 2**16:
        return Image.fromarray((pixels.clip(0) >> 8).astype(np.uint8))
    if pixels.dtype.kind != "f" or not (maximum <= 2 or 32 <= maximum < 256):
        raise Refusal(f"its values reach {maximum:g}, so which is white is unknown; save it with 8 or 16 bits")
    return Image.fromarray((np.nan_to_num(pixels) * (255 if maximum <= 2 else 1)).clip(0, 255).round().astype(np.uint8))


@lru_cache(maxsize=8)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to do. A profile that is damaged, or for other channels, is ignored as viewers do."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None


def is_hdr_or_wide_gamut(code: tuple[int, int]) -> bool:
    """Whether (transfer function, primaries) needs `convert_signal_to_srgb`."""
    return code[0] in (PQ, HLG) or code[1] in TO_SRGB_PRIMARIES


def convert_signal_to_srgb(signal: np.ndarray, transfer: int, primaries: int) -> Image.Image:
    """HDR or wide-gamut R'G'B' [H, W, 3] in 0 to 1, as an sRGB image."""
    light = _to_linear_light(signal, transfer)
    if primaries in TO_SRGB_PRIMARIES:
        light = (light @ np.array(TO_SRGB_PRIMARIES[primaries], np.float32).T).clip(0)
    if transfer in (PQ, HLG):  # one factor for all three channels keeps the hue
        peak = np.maximum(light[..., :1], light[..., 1:2])  # nested calls would cost mypy minutes
        peak = np.maximum(peak, light[..., 2:]).clip(TONE_MAPPING_KNEE)
        headroom = 1 - TONE_MAPPING_KNEE
        light *= (TONE_MAPPING_KNEE + headroom * np.tanh((peak - TONE_MAPPING_KNEE) / headroom)) / peak
    encoded = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray((255 * encoded.clip(0, 1) + 0.5).astype(np.uint8))


def _to_linear_light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Displayed light, with white at 1. The HDR curves are those of ITU-R BT.2100."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        return ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578) * (10000 / WHITE_NITS)
    if transfer == HLG:  # on a display of 1,000 nits, whose gamma of 1.2 acts on each channel
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return scene**1.2 * (1000 / WHITE_NITS)
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
