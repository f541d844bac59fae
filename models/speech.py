"""A sentence as the inputs of the published Piper and Kokoro models."""

import json
from pathlib import Path

import numpy as np

from trt_fancy_plugins.io.interface import Feeds

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
_TEXTS = [(1, 8), (1, 64), (1, 256)]
SHAPES = {"piper": {"input": _TEXTS, "input_lengths": (1,)}, "kokoro": {"input_ids": _TEXTS}}

# The quick brown fox jumps over the lazy dog.
_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑks dʒˈʌmps ˌoʊvəɹ ðə lˈeɪzi dˈɔɡ."  # noqa: RUF001


def _from_hub(repository: str, file: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file)).read_bytes()


def piper_says() -> Feeds:
    """A blank follows each phoneme. Noise scales of 0 make the speech the same in every run."""
    table = json.loads(_from_hub(PIPER[0], f"{PIPER[1]}.json"))["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{_PHONEMES}$")]
    scales = np.float32([0, 1, 0])
    return {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": scales}


def kokoro_says(voice: Path | None = None) -> Feeds:
    """A voice's file has a style vector for each length of text. By default it is `af_heart`."""
    table = json.loads(_from_hub(KOKORO[0], "tokenizer.json"))["model"]["vocab"]
    styles = voice.read_bytes() if voice else _from_hub(KOKORO[0], "voices/af_heart.bin")
    return {
        "input_ids": np.int64([[table[symbol] for symbol in f"${_PHONEMES}$"]]),
        "style": np.frombuffer(styles, "<f4").reshape(-1, 1, 256)[len(_PHONEMES)],
        "speed": np.float32([1]),
    }
