"""Activations, bias-act, batch norm and their gradients: one kernel."""
