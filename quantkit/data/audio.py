"""Audio files, as one channel at the model's rate. Plain WAV needs no extra package."""

from __future__ import annotations

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from quantkit.base import limits
from quantkit.base.errors import InputError, brief, check_count, import_extra
from quantkit.data.samples import Inputs
from quantkit.data.text import open_binary
from quantkit.data.vocabularies import optional_json

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")

_RATES = (1000, 384_000)
_CHANNELS = 64
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_BLOCK_FRAMES = 1 << 16
_STREAMED_SIZES = (0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF)  # what recorders write when they cannot seek back
_SHORTEST_SECONDS = 0.025  # one frame of wav2vec2
# The resampling filter: flat to nine tenths of the lower Nyquist frequency, and some 90 dB down from there on.
_ZERO_CROSSINGS, _CUTOFF, _KAISER_BETA = 64, 0.95, 9.0


class AudioProcessor:
    def __init__(self, folder: Path) -> None:
        path = folder / "preprocessor_config.json"
        nested = optional_json(folder / "processor_config.json").get("feature_extractor")
        settings = optional_json(path) or (nested if isinstance(nested, dict) else {})
        self.rate = check_count(f"{path}: sampling_rate", settings.get("sampling_rate", 16_000), *_RATES)
        self._normalize = bool(settings.get("do_normalize", True))

    def __call__(self, clip: tuple[np.ndarray, int], where: object) -> Inputs:
        wave, rate = clip
        if len(wave) < _SHORTEST_SECONDS * rate:
            raise InputError(f"{where}: too short to hold speech, at {len(wave) / rate:.3f} s. Remove it.")
        wave = resample(wave, rate, self.rate)
        if self._normalize:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return {"input_values": wave.astype(np.float32)}


def read_audio(path: Path) -> tuple[np.ndarray, int]:
    """The mean of the channels, in [-1, 1], and the rate."""
    with open_binary(path) as file, np.errstate(all="ignore"):
        wave, rate = _read_wav(file, path) or _read_other(path)
    if not (np.abs(wave) < 1e10).all():
        raise InputError(f"{path}: holds samples that are not finite, or far out of range. Replace or remove it.")
    return wave, rate


def _check_shape(frames: int, channels: int, rate: int, path: Path) -> None:
    check_count(f"{path}: the sampling rate", rate, *_RATES)
    check_count(f"{path}: the number of channels", channels, 1, _CHANNELS)
    if frames > limits.AUDIO_SECONDS * rate:
        raise InputError(f"{path}: longer than the limit of {limits.AUDIO_SECONDS} s. Split it into utterances.")


def _read_wav(file: BinaryIO, path: Path) -> tuple[np.ndarray, int] | None:
    """None for what is not a WAV file of integers or floats."""
    start, layout = file.read(12), b""
    if start[:4] != b"RIFF" or start[8:] != b"WAVE":
        return None
    for _ in range(1000):
        name, size = struct.unpack("<4sI", file.read(8).ljust(8, b"\0"))
        if name == b"data":
            break
        following = file.tell() + size + size % 2
        layout = file.read(min(size, 40)) if name == b"fmt " else layout
        file.seek(following)
    if name != b"data" or len(layout) < 16:
        raise InputError(f"{path}: a damaged WAV file, with no format or no samples. Replace or remove it.")
    kind, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", layout)
    kind = int.from_bytes(layout[24:26], "little") if kind == _EXTENSIBLE else kind
    if bits not in {_PCM: (8, 16, 24, 32), _FLOAT: (32, 64)}.get(kind, ()) or frame_bytes * 8 != channels * bits:
        return None
    present = os.fstat(file.fileno()).st_size - file.tell()
    size = present if size in _STREAMED_SIZES else size
    _check_shape(size // max(frame_bytes, 1), channels, rate, path)
    if size > present:
        raise InputError(f"{path}: cut short, with {present:,} of {size:,} bytes of sound. Replace or remove it.")
    wave = np.empty(size // frame_bytes, np.float32)
    for at in range(0, len(wave), _BLOCK_FRAMES):
        block = wave[at : at + _BLOCK_FRAMES]
        block[:] = _decode(file.read(len(block) * frame_bytes), kind, bits // 8).reshape(-1, channels).mean(axis=1)
    return wave, rate


def _decode(raw: bytes, kind: int, width: int) -> np.ndarray:
    if kind == _FLOAT:
        return np.frombuffer(raw, f"<f{width}")
    if width == 1:
        return np.frombuffer(raw, np.uint8) / 128 - 1
    widened = np.zeros((len(raw) // width, 4), np.uint8)
    widened[:, 4 - width :] = np.frombuffer(raw, np.uint8).reshape(-1, width)
    return widened.view("<i4") / 2**31


def _read_other(path: Path) -> tuple[np.ndarray, int]:
    soundfile = import_extra("soundfile", "audio", f"{path} is not a plain WAV file, so reading it")
    try:
        with soundfile.SoundFile(path) as sound:
            _check_shape(sound.frames, sound.channels, sound.samplerate, path)
            blocks = [np.empty(0, np.float32)]
            while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
            return np.concatenate(blocks), sound.samplerate
    except (RuntimeError, TypeError) as error:
        cause = brief(getattr(error, "error_string", str(error)))
        raise InputError(f"{path}: cannot be read as audio ({cause}). Save it as WAV or FLAC.") from error


def resample(wave: np.ndarray, rate: int, target: int) -> np.ndarray:
    """Band-limited interpolation by a Kaiser-windowed sinc, one phase of the filter at a time."""
    if rate == target:
        return wave
    up, down = target // math.gcd(rate, target), rate // math.gcd(rate, target)
    cutoff = _CUTOFF * min(1, up / down)
    reach = math.ceil(_ZERO_CROSSINGS / cutoff)
    spans = np.lib.stride_tricks.sliding_window_view(np.pad(wave, reach), 2 * reach + 1)
    offsets = np.arange(-reach - 1, reach + 2)
    window = np.kaiser(64 * len(offsets), _KAISER_BETA)
    window_at = np.linspace(offsets[0], offsets[-1], len(window))
    result = np.empty(-(-len(wave) * up // down), np.float32)
    for phase in range(min(up, len(result))):
        first, fraction = divmod(phase * down, up)
        distances = offsets[1:-1] - fraction / up
        taps = cutoff * np.sinc(cutoff * distances) * np.interp(distances, window_at, window)
        result[phase::up] = np.einsum("ij,j->i", spans[first::down], taps.astype(np.float32))
    return result
