"""Frames of a video, in sRGB and oriented as a player would show them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nanonvs.errors import Refusal, import_optional
from nanonvs.scenes import photos
from nanonvs.scenes.colour import convert_signal_to_srgb, is_hdr_or_wide_gamut

VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".m4v", ".avi")
MAX_REORDERED_FRAMES = 16  # in H.264 and HEVC
UNSPECIFIED_COLOUR_MATRIX = 2  # ITU-T H.273
MIN_HD_WIDTH = 1280
MAX_SD_HEIGHT = 576


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


@contextmanager
def _open_stream(path: Path) -> Iterator[Any]:
    av = import_optional("av", "video")
    try:
        # Given a name, FFmpeg would read "a:b.mp4" as a protocol.
        with av.open(str(path.absolute())) as video:
            stream = video.streams.video[0]
            if stream.codec_context is None:
                raise Refusal(f"{path}: the video does not decode (its codec is unknown)")
            if stream.codec_context.width * stream.codec_context.height > photos.MAX_PIXELS:
                raise Refusal(f"{path}: more than the limit of {photos.MAX_PIXELS // 10**6} megapixels")
            yield stream
    except (av.FFmpegError, IndexError) as error:
        raise Refusal(f"{path}: the video does not decode ({error})") from None


def _frame_to_image(frame: Any, longest: int | None, pixel_aspect: float) -> Image.Image:
    options: dict[str, Any] = {}
    if longest:
        width = frame.width * pixel_aspect
        factor = max(1, width / longest, frame.height / longest)
        options = {"width": round(width / factor), "height": round(frame.height / factor), "interpolation": "AREA"}
    if frame.colorspace == UNSPECIFIED_COLOUR_MATRIX and (frame.width >= MIN_HD_WIDTH or frame.height > MAX_SD_HEIGHT):
        options["src_colorspace"] = "ITU709"  # as players assume. FFmpeg's default is BT.601
    if is_hdr_or_wide_gamut(code := (frame.color_trc, frame.color_primaries)):
        image = convert_signal_to_srgb(frame.to_ndarray(format="rgb48le", **options) / np.float32(65535), *code)
    else:
        image = frame.to_image(**options)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return image if matrix is None else _apply_display_matrix(image, np.frombuffer(bytes(matrix), np.int32).tolist())


def _apply_display_matrix(image: Image.Image, matrix: list[int]) -> Image.Image:
    """The 3x3 `matrix` (a b . c d . . . .) shows pixel (x, y) at (a x + c y, b x + d y): quarter turns and mirrors."""
    a, b, _, c, d, *_ = matrix
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        a, d = c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if d < 0 else image


def _decode_at_times(stream: Any, times: list[int]) -> Iterator[tuple[int, Any]]:
    """Each of the ascending `times` (microseconds) with the nearest frame, decoding as few others as it can."""
    ticks_per_microsecond = 1 / (10**6 * float(stream.time_base))
    start = stream.start_time or 0
    half_frame = 0.5e6 / float(stream.average_rate or 30) * ticks_per_microsecond
    frames: Iterator[Any] = iter(())
    frame = None

    def decode_frames() -> Iterator[Any]:
        for packet in stream.container.demux(stream):
            # Before the requested frame, only reference frames are needed.
            is_early = packet.pts is not None and packet.pts < earliest
            stream.codec_context.skip_frame = "NONREF" if is_early else "DEFAULT"
            yield from (frame for frame in packet.decode() if frame.pts is not None)

    for time in times:
        earliest = start + time * ticks_per_microsecond - half_frame
        if frame is None or frame.pts < earliest:
            # Frames are stored out of order, so a keyframe that is stored before this one may show after it.
            seek_time = int(min(earliest - MAX_REORDERED_FRAMES * 2 * half_frame, 2**62))
            if frame is None or _has_keyframe_between(stream, frame.pts, seek_time):
                stream.container.seek(max(seek_time, start), stream=stream)
                frames = decode_frames()
            if (frame := next((frame for frame in frames if frame.pts >= earliest), None)) is None:
                return
        yield time, frame


def _has_keyframe_between(stream: Any, start: int, end: int) -> bool:
    index = stream.index_entries
    before = index.search_timestamp(end)
    return before >= 0 and index[before].timestamp > start


def read_video_frames(path: Path, requested: Sequence[int], by_time: bool) -> list[Image.Image]:
    """Frames by their number, or the nearest to times in microseconds."""
    found = {}
    keys = set(requested)
    with _open_stream(path) as stream:
        frames = _decode_at_times(stream, sorted(keys)) if by_time else enumerate(stream.container.decode(stream))
        for key, frame in frames:
            if key in keys:
                found[key] = _frame_to_image(frame, None, 1)
            if len(found) == len(keys):
                return [found[key] for key in requested]
    raise Refusal(f"{path}: the video ends before {'time' if by_time else 'frame'} {min(keys - found.keys())}")


def sample_video_frames(path: Path, count: int, longest: int) -> Iterator[tuple[int, Image.Image]]:
    """At evenly spaced times: the time in microseconds, and its frame with square pixels."""
    with _open_stream(path) as stream:
        # Files declare their duration wrongly or not at all.
        last = max((packet.pts for packet in stream.container.demux(stream) if packet.pts is not None), default=0)
        duration = int((last - (stream.start_time or 0)) * stream.time_base * 10**6)
        stream.codec_context.thread_type = "AUTO"
        times = np.linspace(0, duration, count, endpoint=False).astype(int).tolist()
        for time, frame in _decode_at_times(stream, times):
            yield time, _frame_to_image(frame, longest, float(stream.sample_aspect_ratio or 1))
