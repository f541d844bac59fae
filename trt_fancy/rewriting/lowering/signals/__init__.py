"""Fourier transforms and the overlap-add that follows them."""

from trt_fancy.rewriting.lowering.rule import Rule
from trt_fancy.rewriting.lowering.signals import dft, overlap, scatter, stft

RULES = [
    Rule("MelWeightMatrix as a constant", {"MelWeightMatrix"}, stft.fold_mel_matrix),
    Rule("STFT with its arguments folded", {"STFT"}, stft.fold_arguments),
    Rule("STFT as frames and a DFT", {"STFT"}, stft.as_frames),
    Rule("DFT as matrix products", {"DFT"}, dft.as_products),
    Rule("Col2Im as shifted sums", {"Col2Im"}, overlap.col2im_as_sums),
    Rule("ScatterND with a reduction", {"ScatterND"}, scatter.lower_nd),
    Rule("ScatterElements with a reduction", {"ScatterElements"}, scatter.lower_elements, True),
]
