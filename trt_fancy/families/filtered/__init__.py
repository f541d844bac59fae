"""Filtered activations: FIR resampling around an activation."""
