"""Fourier transforms, overlap-adds, and scatters with a reduction."""
