"""Filtered activations: FIR resampling on either side of an activation, in one kernel."""
