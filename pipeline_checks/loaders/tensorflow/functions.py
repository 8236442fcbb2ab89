"""What a map function does about randomness, and where the user wrote it."""

from __future__ import annotations

import dis
import functools
import inspect
import random
import types
from typing import Any

import numpy as np

from pipeline_checks.core import locations
from pipeline_checks.loaders.tensorflow.private import Function

_LIBRARIES = ("tensorflow.", "keras.", "tf_keras.", "numpy.")
_NO_DRAW = {"seed", "default_rng", "RandomState", "Random", "Generator", "get_state", "set_state"}
_RANDOM_OPS = ("Random", "Multinomial", "TruncatedNormal", "SampleDistortedBoundingBox")


def _users(function: Any) -> types.FunctionType | None:
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "python_function", function))
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType):
        return None
    return None if (function.__module__ or "").startswith(_LIBRARIES) else function


def name(function: Function) -> str:
    found = _users(function.python)
    return found.__name__.strip("<>") if found else ""


def where(function: Function) -> str:
    """`file:line` of the user's function, if the stage has one."""
    found = _users(function.python)
    return locations.of_code(found.__code__) if found else ""


def random_ops(ops: frozenset[str]) -> list[str]:
    """The `tf.random` ops, which keep their state in the iterator."""
    return sorted(op for op in ops if op.startswith(_RANDOM_OPS) and "Dataset" not in op)


def draws(function: Function) -> bool:
    """Whether it draws anew at each call: by `tf.random`, a `Generator` or a Keras layer."""
    ops = function.ops
    keeps_seed = any(op.startswith("Assign") for op in ops)
    stateless = any(op.startswith("Stateless") and ("Random" in op or "Normal" in op) for op in ops)
    return bool(random_ops(ops)) or "RngReadAndSkip" in ops or (stateless and keeps_seed)


def calls_python(function: Function) -> bool:
    return any("PyFunc" in op for op in function.ops)


def is_repeatable(function: Function) -> bool:
    """Whether the dataset that it builds has the same elements in the same order each time."""
    inner = ("Shuffle", "Repeat", "Generator", "Random", "DirectedInterleave")
    datasets = any(op.startswith(inner) and "Dataset" in op for op in function.ops)
    return not (datasets or draws(function) or calls_python(function))


def traced_draw(function: Function) -> tuple[str, bool] | None:
    """A NumPy or Python draw that ran once, at tracing: its name, and whether it surely ran."""
    return None if calls_python(function) else _find_draw(_users(function.python), depth=3)


def _find_draw(function: types.FunctionType | None, depth: int) -> tuple[str, bool] | None:
    if function is None or not depth:
        return None
    known = dict(function.__globals__)
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        known[variable] = cell.cell_contents
    value, text, sure = None, "", True
    for op in dis.get_instructions(function):
        if op.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value, text = known.get(op.argval), op.argval
        elif op.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not None:
            text += f".{op.argval}"
            generator = isinstance(
                value, np.random.Generator | np.random.RandomState | random.Random
            )
            if generator or value is np.random or value is random:
                if op.argval not in _NO_DRAW:
                    return text, sure
                value = None
            else:
                value = getattr(value, op.argval, None) if inspect.ismodule(value) else None
        else:
            value, sure = None, sure and "JUMP" not in op.opname
        if inspect.isfunction(value) and (inner := _find_draw(_users(value), depth - 1)):
            return inner[0], sure and inner[1]
    return None
