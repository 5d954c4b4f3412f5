"""Whisper's input: the log-mel spectrogram of a clip that is padded with silence to a fixed length."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from quantkit.base.errors import InputError, check_count
from quantkit.data.preprocess.audio import resample
from quantkit.data.preprocess.vocabularies import processor_settings
from quantkit.data.samples import Inputs

_TOP_HERTZ = 8000
_DYNAMIC_RANGE = 8  # in powers of ten


class LogMelProcessor:
    def __init__(self, folder: Path) -> None:
        settings, path = processor_settings(folder, "feature_extractor", "audio_processor")

        def setting(key: str, default: int, high: int, low: int = 1) -> int:
            return check_count(f"{path}: {key}", settings.get(key, default), low, high)

        self.rate, self.seconds = setting("sampling_rate", 16_000, 48_000, low=1000), setting("chunk_length", 30, 60)
        self._window, self._hop = setting("n_fft", 400, 1000, low=2), setting("hop_length", 160, 1000, low=64)
        self._filters = _mel_filters(setting("feature_size", 80, 512), np.fft.rfftfreq(self._window, 1 / self.rate))

    def __call__(self, clip: tuple[np.ndarray, int], where: object) -> Inputs:
        wave, rate = clip
        if not 0 < len(wave) <= self.seconds * rate:
            advice = (
                f"the model hears {self.seconds} s at once. Split it into utterances"
                if len(wave)
                else "is empty. Remove it"
            )
            raise InputError(f"{where}: lasts {len(wave) / rate:.1f} s, and {advice}.")
        wave = resample(wave, rate, self.rate)[: self.seconds * self.rate].astype(np.float64)
        wave = np.pad(np.pad(wave, (0, self.seconds * self.rate - len(wave))), self._window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(wave, self._window)[:: self._hop][:-1]
        power = np.square(np.abs(np.fft.rfft(frames * np.hanning(self._window + 1)[:-1])))
        logs = np.log10(np.maximum(np.einsum("mf,tf->mt", self._filters, power), 1e-10))
        return {"input_features": ((np.maximum(logs, logs.max() - _DYNAMIC_RANGE) + 4) / 4).astype(np.float32)}


def _mel_filters(count: int, frequencies: np.ndarray) -> np.ndarray:
    """Triangles of equal area, evenly spaced on Slaney's mel scale, which is linear up to 1 kHz at mel 15."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_TOP_HERTZ / 1000) / step, count + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.minimum((frequencies - low) / (middle - low), (high - frequencies) / (high - middle))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low))
