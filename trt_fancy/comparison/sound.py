"""Recognises waveforms, and measures them as sound is measured."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.signal import spectrogram
from scipy.stats import gmean

from trt_fancy.comparison.blocks import Summary, values_of, wide
from trt_fancy.comparison.scales import mask_level

_FRAME = 512
_EXCERPT = 32 * _FRAME
_LEAST_SAMPLES, _SECOND = 2048, 8000
_FLAT = 0.5
"""The geometric mean of a spectrum over its mean is near 1 for logits, and far less for sound."""
_QUIET = 1e-6
"""Power below this share of the mean counts as silence, or empty bands would decide."""


def _excerpts(arrays: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    for array in arrays:
        for channel in np.ndindex(array.shape[:-1]):
            for start in range(0, array.shape[-1] - _FRAME + 1, _EXCERPT):
                excerpt = wide(array[channel][start : start + _EXCERPT])
                yield np.where(np.isfinite(excerpt), excerpt, 0)


def _power(signals: np.ndarray) -> np.ndarray:
    """Returns the power by band and frame. Its mean over the bands is the signal's mean square."""
    return np.asarray(spectrogram(signals, 2, "hann", _FRAME, _FRAME // 2, detrend=False)[2])


def is_waveform(reference: Sequence[np.ndarray]) -> bool:
    """A waveform is one or two long channels around zero, which have a pitch or stay within 1.

    Logits over a large vocabulary do neither.
    """
    longest = max(reference, key=lambda array: array.shape[-1:])
    channels = longest.shape[1] if longest.ndim == 3 else 1
    is_long = longest.size > 0 and 1 <= longest.ndim <= 3 and longest.shape[-1] >= _LEAST_SAMPLES
    if not is_long or channels > 2:
        return False
    values = Summary.of(values_of([longest]))
    mean = np.mean([excerpt.mean() for excerpt in _excerpts([longest])])
    if values.low >= 0 or abs(mean) > values.typical / 2 or mask_level([longest]) > -np.inf:
        return False
    # The lowest bands hold the drift of logits from common words to rare ones.
    bands = np.asarray(sum(_power(excerpt).sum(-1) for excerpt in _excerpts([longest])))[4:]
    is_coloured = bool(gmean(bands + np.finfo(float).tiny) < _FLAT * bands.mean())
    return is_coloured or (values.peak <= 1 and longest.shape[-1] >= _SECOND)


def spectral_distance(got: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The log-spectral distance in dB: the RMS over the bands, averaged over the frames."""
    silence = _QUIET * Summary.of(_excerpts(reference)).typical ** 2 + np.finfo(float).tiny
    total, frames = 0.0, 0
    for pair in zip(_excerpts(got), _excerpts(reference), strict=True):
        ours, true = 10 * np.log10(_power(np.stack(pair)) + silence)
        distances = np.sqrt(np.mean((ours - true) ** 2, axis=0))
        total, frames = total + float(distances.sum()), frames + distances.size
    return total / frames
