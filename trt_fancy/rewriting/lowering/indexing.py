"""Indexing, sequences and sizes that depend on the data."""

from trt_fancy.rewriting.lowering import data_sizes, masks, one_dimensional, sequences, sorting
from trt_fancy.rewriting.lowering.rule import Rule

RULES = [
    Rule("SequenceLength as a size", {"SequenceLength"}, sequences.measure_sequence),
    Rule("SequenceAt as the tensor itself", {"SequenceAt"}, sequences.take_element),
    Rule("ConcatFromSequence as Concat", {"ConcatFromSequence"}, sequences.join_elements),
    Rule("NonZero of a constant, folded", {"NonZero"}, masks.fold_nonzero, is_for_rtx_only=True),
    Rule("repeated NonZero, shared", {"NonZero"}, masks.share_nonzero, is_for_rtx_only=True),
    Rule("masked assignment as Where", {"NonZero"}, masks.compute_every_row, is_for_rtx_only=True),
    Rule("NonZero as a running count", {"NonZero"}, masks.count_nonzero, is_for_rtx_only=True),
    Rule("long TopK in rounds", {"TopK"}, sorting.take_in_rounds),
    Rule(
        "size from the data, computed on the GPU",
        data_sizes.SIZE_INPUTS.keys(),
        data_sizes.compute_on_device,
    ),
    Rule("bound on a length from the data", {"Range"}, data_sizes.bound_range),
    Rule(
        "zeros added to a Conv, dropped", {"Add"}, one_dimensional.drop_zeros, is_for_rtx_only=True
    ),
    Rule("1-D Resize as 2-D", {"Resize"}, one_dimensional.resize_as_image, is_for_rtx_only=True),
]
