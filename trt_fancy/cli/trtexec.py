"""Our equivalents of the trtexec flags that we do not have."""

_QUANTISED = "a model with Q/DQ nodes; add --fp16 for its other layers"

INSTEAD = {
    "--onnx": "the model's path, with no flag",
    "--loadEngine": "the engine's path with no flag, after run or bench",
    "--saveEngine": "convert -o FILE",
    "--bf16": "--precision bf16",
    "--best": "--fp16",
    "--int8": _QUANTISED,
    "--fp8": _QUANTISED,
    "--calib": _QUANTISED,
    "--noTF32": "nothing: TF32 is off unless you give --tf32",
    "--stronglyTyped": "nothing: every engine is strongly typed",
    "--skipInference": "convert",
    "--buildOnly": "convert",
    "--layerPrecisions": "--keep-fp32 PATTERN",
    "--inputIOFormats": "--cast-io",
    "--outputIOFormats": "--cast-io",
    "--memPoolSize": "--workspace SIZE",
    "--builderOptimizationLevel": "--opt-level N",
    "--timingCacheFile": "--timing-cache FILE",
    "--computeCapabilities": "--arch",
    "--hardwareCompatibilityLevel": "--hardware-compatible LEVEL",
    "--versionCompatible": "--version-compatible",
    "--loadInputs": "--inputs FILE, with the arrays saved by numpy.savez",
    "--dumpProfile": "bench --per-layer",
    "--dumpLayerInfo": "inspect ENGINE --json",
    "--verbose": "trt-fancy -v COMMAND",
}
