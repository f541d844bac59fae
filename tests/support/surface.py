"""The public surface of the two packages, read from the code."""

import ast
import functools
import inspect
import typing

import typer.main

import trt_fancy
import trt_fancy_plugins
from trt_fancy import polygraphy_extension
from trt_fancy.cli.commands import app
from trt_fancy_plugins import arrays


def exported():
    """Everything in an `__all__`, and the Polygraphy extension's functions, by full name."""
    listed = {module: module.__all__ for module in (trt_fancy, trt_fancy_plugins, arrays)}
    listed[polygraphy_extension] = ["export_argument_groups", "make_runner", "network_from_onnx"]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in listed.items()
        for name in names
    }


def _is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("trt_fancy")


def attributes(cls):
    """The public names that instances get from the class, from its fields, or by assignment."""
    names = set()
    for own in filter(_is_ours, cls.__mro__):
        names |= {*vars(own), *inspect.get_annotations(own)}
        names |= {
            node.attr
            for node in ast.walk(ast.parse(inspect.getsource(own)))
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        }
    return sorted(name for name in names if not name.startswith("_"))


def methods(cls):
    members = {name: getattr(cls, name, None) for name in attributes(cls)}
    return {name: v for name, v in members.items() if inspect.isfunction(v) or inspect.ismethod(v)}


@functools.cache
def classes():
    """The exported classes, and those of results and of their attributes, by name."""
    found, pending = {}, list(exported().values())
    while pending:
        value = pending.pop()
        if typing.get_args(value):
            pending += typing.get_args(value)
        elif _is_ours(value) and value.__name__ not in found:
            found[value.__name__] = value
            hints = typing.get_type_hints(value)
            pending += [hint for name, hint in hints.items() if not name.startswith("_")]
        elif inspect.isfunction(inspect.unwrap(value)):
            pending.append(inspect.get_annotations(value, eval_str=True).get("return"))
    return found


def parameters(function):
    """In order, spelled as in "x", "axis=1", "*", "out=None" and "**params".

    A default that is no plain value reads as "...".
    """
    bare = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    spelled = []
    for p in bare:
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in spelled):
            spelled.append("*")
        plain = p.default is p.empty or isinstance(p.default, int | float | str | tuple | None)
        spelled.append(str(p).replace(" ", "") if plain else f"{p.name}=...")
    return spelled


def flags():
    """Each command's arguments and flags. Those before the command are under ""."""
    root = typer.main.get_command(app)
    return {
        name: [flag for p in command.params for flag in (*p.opts, *p.secondary_opts)]
        for name, command in {"": root, **root.commands}.items()
    }
