"""The registry of activations: the built-in ones, and those that users add."""

import importlib
import os
import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

from trt_fancy_plugins.errors import FancyError, failure_of
from trt_fancy_plugins.formulas.activation import Activation, check_derivatives
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.formulas.table import BUILT_IN

ENTRY_POINT_GROUP = "trt_fancy.activations"

_table = {activation.name: activation for activation in BUILT_IN}
_embedded: set[str] = set()
"""The names of the activations that came from a model or an engine."""
_lock = threading.RLock()
_discovered = False

listeners: list[Callable[[], None]] = []
"""Called after every addition."""

loaded_files: list[Path] = []
"""The users' Python files loaded so far, which `deploy` copies into the repository."""


def _same_function(a: Activation, b: Activation) -> bool:
    return a.params.keys() == b.params.keys() and parse(a.formula().text) == parse(b.formula().text)


def add_activation(activation: Activation) -> Activation:
    """Adds a user's activation. Declaring the very same one again is harmless.

    Args:
        activation: The declaration, whose derivatives are checked against its formula.
    """
    check_derivatives(activation)
    with _lock:
        name = activation.name
        if name in _embedded and _same_function(_table.get(name, activation), activation):
            _embedded.remove(name)
            _table[name] = activation
        known = _table.setdefault(name, activation)
        if vars(known) != vars(activation):
            raise FancyError(f"An activation named {known.name!r} exists. Choose another name.")
        for listener in listeners:
            listener()
    return known


def add_embedded(activation: Activation) -> bool:
    """Adds an activation from a model or an engine, unless it is known. True if it was new."""
    with _lock:
        known = activations().get(activation.name)
        if not known:
            add_activation(activation)
            _embedded.add(activation.name)
        elif not _same_function(known, activation):
            raise FancyError(
                f"It was made with {activation.name} = `{activation.formula().text}`, but the one "
                f"in force is `{known.formula().text}`. Rename or leave out that one, or convert "
                "the original model again."
            )
        return not known


def _execute(source: str | Path) -> Path:
    path = Path(source)
    if path.suffix.lower() != ".py":
        return Path(importlib.import_module(str(source)).__file__ or "")
    runpy.run_path(str(path))
    return path


def load_activations(source: str | Path) -> None:
    """Runs a Python file, or imports a module, that calls `add_activation`.

    Args:
        source: The path of a .py file, or a module's name.
    """
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to the report
            path = _execute(source)
    except (Exception, SystemExit) as error:
        cause = error if isinstance(error, FancyError) else f"{failure_of(Path(source), error)}."
        raise FancyError(f"Cannot load activations from {source}: {cause}") from error
    if path.is_file() and path.resolve() not in loaded_files:
        loaded_files.append(path.resolve())


def activations() -> Mapping[str, Activation]:
    """Returns all activations. The first call loads entry points and $TRT_FANCY_ACTIVATIONS."""
    global _discovered
    with _lock:
        if not _discovered:
            _discovered = True
            listed = os.environ.get("TRT_FANCY_ACTIVATIONS", "").split(os.pathsep)
            for source in [e.module for e in entry_points(group=ENTRY_POINT_GROUP)] + listed:
                if source:
                    load_activations(source)
    return _table


def get_activation(name: str) -> Activation:
    """Returns the activation of that name.

    Args:
        name: The name of a built-in activation, or of one that was added.
    """
    table = activations()
    if name not in table:
        raise FancyError(
            f"Unknown activation {name!r}. Known: {', '.join(table)}. "
            "Load your own with --activations FILE.py."
        )
    return table[name]


def is_built_in(activation: Activation) -> bool:
    return activation in BUILT_IN
