"""What a call of Keras' `fit`, Lightning's `fit` or `Trainer.train` would read."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline_checks.loaders import adapter_for
from pipeline_checks.loaders.arrays import ArraysAdapter, is_nest_of_arrays
from pipeline_checks.loaders.models import ModelFacts, facts_of

EPOCHS = 3
LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


@dataclass(frozen=True)
class Training:
    """One source of training data and one of validation data, with the audit's arguments."""

    pipeline: Any
    validation: Any = None
    model: ModelFacts | None = None
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    epochs: int = EPOCHS
    most_steps: int | None = None
    """The loop stops after so many steps in all, so its data need not end."""


def trainings_of(given: Any, model: Any = None) -> list[Training] | None:
    """None unless `given` is a Lightning data module, module or trainer, or a `Trainer`."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    if isinstance(given, trainer):
        return of_hugging_face(given)
    for lightning in filter(None, map(sys.modules.get, LIGHTNING)):
        if isinstance(given, lightning.LightningDataModule):
            module = model if isinstance(model, lightning.LightningModule) else None
            trainer = given.trainer or _plain_trainer(lightning)
            return of_lightning(trainer, module, datamodule=given)
        if isinstance(given, lightning.LightningModule):
            return of_lightning(given._trainer or _plain_trainer(lightning), given)
        if isinstance(given, lightning.Trainer):
            return _of_last_fit(given)
    return None


def _pairs(pipelines: list[Any], validations: list[Any], **shared: Any) -> list[Training]:
    """Every source is read, and each is held against the first of the other kind."""
    first = validations[0] if validations else None
    pairs = [(each, first) for each in pipelines] + [(pipelines[0], v) for v in validations[1:]]
    return [Training(pipeline, validation, **shared) for pipeline, validation in pairs]


def _as_fit_reads(x: Any, y: Any, weights: Any, batch_size: int | None, shuffle: Any) -> Any:
    if y is None and not is_nest_of_arrays(x):
        return x
    parts = tuple(part for part in (x, y, weights) if part is not None)
    return ArraysAdapter(parts, batch_size, bool(shuffle))


def of_keras(model: Any, given: Mapping[str, Any]) -> Training:
    """`given` has all the arguments of `fit` by name."""
    size, steps = given["batch_size"], given["steps_per_epoch"]
    arrays = given["x"], given["y"], given["sample_weight"]
    pipeline, validation = _as_fit_reads(*arrays, size, given["shuffle"]), given["validation_data"]
    if isinstance(validation, tuple | list):
        x, y, weights = (*validation, None, None)[:3]
        validation = _as_fit_reads(x, y, weights, given["validation_batch_size"] or size, False)
    elif validation is None and given["validation_split"] and isinstance(pipeline, ArraysAdapter):
        pipeline, validation = pipeline.split(given["validation_split"])
    # Keras takes -1 for no limit.
    steps, validation_steps = (
        n if n and n > 0 else None for n in (steps, given["validation_steps"])
    )
    epochs = _epochs_to_read(pipeline, steps, max(given["epochs"] - given["initial_epoch"], 1))
    return Training(pipeline, validation, facts_of(model), steps, validation_steps, epochs)


def _epochs_to_read(pipeline: Any, steps: int | None, planned: int) -> int:
    """Data that is read on from epoch to epoch must last for the planned epochs, and no more."""
    if not steps:
        return min(planned, EPOCHS) if isinstance(pipeline, Iterator) else EPOCHS
    structure = adapter_for(pipeline).structure
    if structure.length:
        return min(planned, max(EPOCHS, math.ceil(structure.length / steps) + 1))
    return min(planned, EPOCHS) if structure.finite is False else planned


def _samplers(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    inner = getattr(batches, "batch_sampler", batches)  # accelerate wraps it
    return [getattr(loader, "sampler", None), getattr(inner, "sampler", None)]


def _by_epoch(loader_of: Callable[[int], Any], tells_loader: bool) -> Callable[[int], Any]:
    """Both trainers call the sampler's `set_epoch`. Only Hugging Face calls the loader's own."""

    def each_epoch(epoch: int) -> Any:
        loader = loader_of(epoch)
        for part in (loader if tells_loader else None, *_samplers(loader)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        return loader

    return each_epoch


def facts_of_trainer(trainer: Any) -> ModelFacts:
    processor = getattr(trainer, "processing_class", None)
    tokenizer = getattr(processor, "tokenizer", processor)
    is_one = hasattr(tokenizer, "convert_ids_to_tokens")
    return dataclasses.replace(facts_of(trainer.model), tokenizer=tokenizer if is_one else None)


def of_hugging_face(trainer: Any) -> list[Training]:
    loader, held_out = trainer.get_train_dataloader(), trainer.eval_dataset
    names = list(held_out) if isinstance(held_out, dict) else [] if held_out is None else [None]
    return _pairs(
        [_by_epoch(lambda _: loader, tells_loader=True)],
        [trainer.get_eval_dataloader(name) for name in names],
        model=facts_of_trainer(trainer),
        most_steps=trainer.args.max_steps if trainer.args.max_steps > 0 else None,
    )


def _plain_trainer(lightning: Any) -> Any:
    """A data module's hooks may ask their trainer for its rank or its epoch."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", devices=1, **quiet)


def _of_last_fit(trainer: Any) -> list[Training]:
    if trainer.lightning_module is None:
        raise TypeError(
            "This Lightning Trainer has no data before fit(); pass the data module or the "
            "LightningModule that has the loaders."
        )
    if trainer.datamodule is not None:
        return of_lightning(trainer, trainer.lightning_module, datamodule=trainer.datamodule)
    loaders = trainer.train_dataloader, trainer.val_dataloaders
    return of_lightning(trainer, trainer.lightning_module, *loaders)


def _flat(loaders: Any) -> list[Any]:
    """Lightning takes one loader, or lists and dicts of them."""
    loaders = getattr(loaders, "iterables", loaders)  # a CombinedLoader
    if isinstance(loaders, Mapping | list | tuple):
        parts = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [each for part in parts for each in _flat(part)]
    return [] if loaders is None else [loaders]


def _hook(name: str, *owners: Any) -> Callable[[], Any] | None:
    """The first of that name that the user has defined. Lightning's own only raise."""
    hooks = (getattr(owner, name) for owner in owners if owner is not None)
    return next((h for h in hooks if not getattr(h, "__module__", "").endswith("core.hooks")), None)


def of_lightning(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
) -> list[Training]:
    """The arguments are those of `Trainer.fit`. This runs `prepare_data` and `setup` as it does."""
    if hasattr(train_dataloaders, "train_dataloader"):
        train_dataloaders, datamodule = None, train_dataloaders
    owners = [owner for owner in (datamodule, model) if owner is not None]
    _set_up(trainer, owners)
    make = _hook("train_dataloader", *owners) if train_dataloaders is None else None
    if make is None and train_dataloaders is None:
        raise TypeError(f"{type(owners[0]).__name__} has no train_dataloader(); pass its data.")
    if val_dataloaders is None and trainer.limit_val_batches:
        val_dataloaders = (_hook("val_dataloader", *owners) or list)()
    every = trainer.reload_dataloaders_every_n_epochs

    @functools.lru_cache(maxsize=1)
    def loaders(_: int) -> list[Any]:
        return [_sharded(trainer, each) for each in _flat(make() if make else train_dataloaders)]

    def loader_of(number: int, epoch: int) -> Any:
        return loaders(epoch // every if every else 0)[number]

    numbers = range(len(loaders(0)))
    limits = (trainer.max_steps, trainer.limit_train_batches)
    limit = trainer.limit_val_batches
    validations = _flat(val_dataloaders)
    endless = any(adapter_for(each).length() is None for each in validations)
    return _pairs(
        [_by_epoch(functools.partial(loader_of, n), tells_loader=False) for n in numbers],
        validations,
        model=None if model is None else facts_of(model),
        validation_steps=limit if endless and isinstance(limit, int) else None,
        most_steps=next((n for n in limits if isinstance(n, int) and n > 0), None),
    )


def _set_up(trainer: Any, owners: list[Any]) -> None:
    for owner in owners:
        owner.trainer = trainer
    for owner in owners:
        owner.prepare_data()
    for owner in owners:
        owner.setup(stage="fit")


def _sharded(trainer: Any, loader: Any) -> Any:
    """With several processes, Lightning gives the training loader a shuffling sampler."""
    if trainer.world_size == 1:
        return loader
    states = sys.modules[type(trainer.state).__module__]
    return trainer._data_connector._prepare_dataloader(loader, True, states.RunningStage.TRAINING)
