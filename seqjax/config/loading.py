"""From a preset name or a file, plus overrides, to a Config."""

import dataclasses
import importlib
import os
import pathlib
import pkgutil
import runpy
import traceback
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from seqjax.config import values
from seqjax.config.schema import Config
from seqjax.config.validation import validate, validate_data, validate_mesh
from seqjax.errors import UserError, suggest

ConfigSource: TypeAlias = str | os.PathLike[str] | ConfigDict | Mapping[str, Any]


def default_config() -> ConfigDict:
    """Every default, in a locked ConfigDict for a preset to edit."""
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()


def preset_names() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module("seqjax.configs").__path__)
    return sorted(module.name.replace("_", "-") for module in modules if module.name != "base")


def load_config(source: ConfigSource, overrides: Mapping[str, Any]) -> Config:
    """The config that `source` describes. Keys that it leaves out keep their defaults."""
    if isinstance(source, str | os.PathLike):
        source = _read(os.fspath(source))
    given = source.to_dict() if isinstance(source, ConfigDict) else source
    return apply_overrides(values.update(Config(), given), overrides)


def load_training_config(
    source: ConfigSource, overrides: Mapping[str, Any], data: object, valid: object, init: object
) -> Config:
    """The config of a `seqjax train`, with every check that needs neither files nor devices."""
    config = load_config(source, overrides)
    validate_data(config.data, overrides.keys(), has_valid=bool(valid))
    validate_mesh(config.mesh)
    if init is None:  # Otherwise the architecture is not known yet.
        validate(config)
        if config.train.needs_init or config.model.lora_rank:
            raise UserError(
                "this config adapts a trained model. Give --init: a run, an export or a hub id "
                "such as distilbert/distilgpt2."
            )
    if not data and not config.data.builtin:
        raise UserError(
            "there is nothing to train on. Give --data: raw files, or a prepared folder."
        )
    return config


def default_run_folder(source: ConfigSource) -> str:
    return f"runs/{pathlib.Path(source).stem if isinstance(source, str | os.PathLike) else 'run'}"


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Sets the user's own keys. An inherited key that contradicts one of them yields."""
    overrides = values.flatten(overrides)
    config = values.update(config, overrides)
    for given, other in (("train.steps", "train.epochs"), ("train.epochs", "train.steps")):
        if given in overrides and other not in overrides:
            config = values.update(config, {other: 0})
    axes = {f"mesh.{axis}": size for axis, size in dataclasses.asdict(config.mesh).items()}
    open_axes = {key for key, size in axes.items() if size == -1}
    if open_axes & overrides.keys():
        config = values.update(config, dict.fromkeys(open_axes - overrides.keys(), 1))
    return config


def _read(name: str) -> ConfigDict | Mapping[str, Any]:
    if name in preset_names():
        return importlib.import_module(f"seqjax.configs.{name.replace('-', '_')}").get_config()
    if not name.endswith(".py"):
        raise UserError(
            f'"{name}" is neither a preset nor a .py config file. {suggest(name, preset_names())}'
        )
    if not os.path.isfile(name):
        raise UserError(f"the config file {name} does not exist.")
    try:
        get_config = runpy.run_path(name).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == name]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UserError(f"{name}{line}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{name} must define get_config(), returning a ConfigDict.")
    return config
