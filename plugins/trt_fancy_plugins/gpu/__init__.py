"""The CUDA driver, the compiler and launches. Nothing here knows an operator."""
