"""The IPluginV3 classes, and what differs between TensorRT and TensorRT-RTX."""
