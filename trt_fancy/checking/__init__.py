"""Checks an engine or a rewritten model against the original, and repairs it if it is wrong."""
