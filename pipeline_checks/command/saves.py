"""Keeps a loop's checkpoints off the user's model files while the command watches it.

A loop has to run for two epochs to show its order, and many save after the first. What they write
goes to a temporary folder, where they find it again if they read, copy or rename it.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any

from pipeline_checks.core.patches import Patches
from pipeline_checks.watching.watcher import Watcher

Original = Callable[..., Any]
_MODEL_SUFFIXES = (
    ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".keras", ".h5", ".hdf5", ".pkl",
    ".pickle", ".joblib", ".npz", ".npy", ".onnx", ".msgpack",
)  # fmt: skip
# Module, class and function of the savers that write in native code. These calls are left out.
_LEFT_OUT = (
    ("keras.src.models.model", "Model", "save"),
    ("keras.src.models.model", "Model", "save_weights"),
    ("keras.src.models.model", "Model", "export"),
    ("keras.models", "", "save_model"),
    ("keras.saving", "", "save_model"),
    ("keras.saving", "", "save_weights"),
    ("tensorflow.python.checkpoint.checkpoint", "Checkpoint", "save"),
    ("tensorflow.python.checkpoint.checkpoint", "Checkpoint", "write"),
    ("tensorflow.python.checkpoint.checkpoint_management", "CheckpointManager", "save"),
    ("tensorflow._api.v2.saved_model", "", "save"),
    ("safetensors.torch", "", "save_file"),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
    ("torch.jit._script", "RecursiveScriptModule", "save"),
)


def _path(given: Any) -> str:
    """Empty for an open file or a descriptor."""
    named = isinstance(given, str | bytes | os.PathLike)
    return os.path.abspath(os.fsdecode(given)) if named else ""


class Saves:
    """Until training shows, a script may be preparing its data, so new files are let through."""

    def __init__(self, patches: Patches, watcher: Watcher) -> None:
        self._watcher = watcher
        self._folder: str | None = None
        self._stand_ins: dict[str, str] = {}
        self.held_back: dict[str, None] = {}
        for module in (builtins, io):
            patches.wrap(module, "open", self._open)
        for name in ("replace", "rename"):
            patches.wrap(os, name, self._rename)
        for name in ("remove", "unlink"):
            patches.wrap(os, name, self._remove)
        patches.when_imported("torch", lambda torch: patches.wrap(torch, "save", self._torch_save))

        def leave_out(kind: str, name: str, module: Any) -> None:
            patches.wrap(getattr(module, kind) if kind else module, name, self._leave_out)

        for name, kind, function in _LEFT_OUT:
            patches.when_imported(name, functools.partial(leave_out, kind, function))

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _protects(self, path: str) -> bool:
        watcher = self._watcher
        trains = watcher.steps or watcher.gradients or watcher.has_seen_training
        return bool(trains) or os.path.exists(path)

    def _is_model(self, path: str) -> bool:
        named_so = path.lower().removesuffix(".tmp").endswith(_MODEL_SUFFIXES)
        return (
            named_so and bool(self._watcher.sources or self._protects("")) and self._protects(path)
        )

    def _stand_in(self, path: str) -> str:
        self._folder = self._folder or tempfile.mkdtemp(prefix="pipeline-checks-")
        self.held_back[path] = None
        if path not in self._stand_ins:
            folder = tempfile.mkdtemp(dir=self._folder)
            self._stand_ins[path] = os.path.join(folder, "checkpoint")
        return self._stand_ins[path]

    def _open(
        self, original: Original, file: Any, mode: str = "r", *args: Any, **named: Any
    ) -> Any:
        path = _path(file)
        if "w" in mode and self._is_model(path):
            file = self._stand_in(path)
        return original(self._stand_ins.get(path, file), mode, *args, **named)

    def _torch_save(self, original: Original, obj: Any, f: Any, *args: Any, **named: Any) -> Any:
        if (path := _path(f)) and self._protects(path):
            f = self._stand_in(path)
        return original(obj, f, *args, **named)

    def _leave_out(self, original: Original, *args: Any, **named: Any) -> Any:
        given = inspect.signature(original).bind(*args, **named).arguments.values()
        path = next(filter(None, map(_path, given)), "")
        if not self._protects(path):
            return original(*args, **named)
        self.held_back[path or "a checkpoint"] = None
        return None

    def _rename(self, original: Original, src: Any, dst: Any, **named: Any) -> None:
        source, target = _path(src), _path(dst)
        if source in self._stand_ins:
            self.held_back.pop(source, None)
            self.held_back[target] = None
            self._stand_ins[target] = self._stand_ins.pop(source)
        elif self._is_model(source) and os.path.isfile(source):  # an older checkpoint moves aside
            shutil.copyfile(source, self._stand_in(target))
        elif self._is_model(target):
            shutil.move(source, self._stand_in(target))
        else:
            original(src, dst, **named)

    def _remove(self, original: Original, path: Any, **named: Any) -> None:
        if not (self._stand_ins.pop(_path(path), None) or self._is_model(_path(path))):
            original(path, **named)
