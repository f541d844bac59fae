"""The expression language, and the table of activations written in it."""
