"""A model's inputs and outputs: types, shapes and optimisation profiles."""
