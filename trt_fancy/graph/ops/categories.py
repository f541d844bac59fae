"""ONNX's operators, grouped by what they do. A pass adds or removes those that it treats apart."""


def _operators(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = _operators("Cast CastLike")
RESHAPES = _operators("Flatten Reshape Squeeze Unsqueeze")
VIEWS = RESHAPES | {"Dropout", "Identity"}
"""At inference, their result has the elements of their input, in the same order."""
DATA_MOVEMENT = (CASTS | RESHAPES) | _operators(
    "Concat Expand Gather Identity Pad ScatterND Slice Split Tile Transpose Trilu"
)
SELECTIONS = DATA_MOVEMENT | _operators(
    "Compress DepthToSpace GatherElements GatherND ReduceMax ReduceMin ScatterElements "
    "SpaceToDepth TopK Where"
)
"""Each element of their result is an element of an input, so they round nothing."""
SHAPE_READERS = _operators("Shape Size")

CONVOLUTIONS = _operators("Conv ConvTranspose")
MATRIX_PRODUCTS = _operators("Einsum Gemm MatMul")
PRODUCTS = MATRIX_PRODUCTS | {"Conv"}
LINEAR_LAYERS = CONVOLUTIONS | {"Gemm", "MatMul"}
POOLS = _operators("AveragePool MaxPool")
RECURRENT = _operators("GRU LSTM RNN")
NORMS = _operators(
    "GroupNormalization InstanceNormalization LayerNormalization LpNormalization RMSNormalization"
)

REDUCTIONS = _operators("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum")
MEANS = _operators("GlobalAveragePool ReduceMean")
SUMS = MEANS | {"AveragePool", "ReduceSum"}
TOTALS = _operators("CumSum ReduceL1 ReduceSum")
"""These sums are not divided by the number of their terms."""

POINTWISE = _operators(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast CastLike Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
)
"""Each element of their result is a function of the inputs' elements at the same place."""
ARITHMETIC = _operators("Abs Add Clip Div Max Min Mul Neg Relu Sub Sum Where")
ROUNDINGS = _operators("Ceil Floor Mod Round")
PERIODIC = _operators("Cos Sin Tan")
QUANTISATION = _operators("DequantizeLinear QuantizeLinear")
CONTROL_FLOW = _operators("If Loop Scan")
