"""The files of a Hugging Face folder: `config.json`, and safetensors in one file or several with an index."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from k3lab.model.config import ModelConfig
from k3lab.model.errors import ModelError
from k3lab.model.huggingface import settings, tensors
from k3lab.model.k3 import K3

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_SHARD_BYTES = 5 * 10**9


def read_config(folder: Path) -> ModelConfig:
    official = _read_json(folder / "config.json")
    try:
        return settings.from_official(official)
    except (ValueError, TypeError) as error:
        raise ModelError(f"{folder / 'config.json'}: {error}") from error


def read_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """The folder's weights as `K3`'s state dict, in their stored dtypes."""
    names = set(_read_json(folder / INDEX).get("weight_map", {}).values()) if (folder / INDEX).exists() else {WEIGHTS}
    with ExitStack() as stack:
        holders: dict[str, Any] = {}
        for name in sorted(names):
            try:
                shard = stack.enter_context(safe_open(folder / name, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {folder / name}: {error}") from error
            holders |= dict.fromkeys(shard.keys(), shard)
        return tensors.from_official(config, holders, lambda name: holders[name].get_tensor(name))


def write_folder(model: K3, folder: Path, dtype: torch.dtype, max_shard_bytes: int = MAX_SHARD_BYTES) -> None:
    official = settings.to_official(model.config, str(dtype).removeprefix("torch."))
    folder.mkdir(parents=True, exist_ok=True)
    shards = list(_shards(tensors.to_official(model, dtype), max_shard_bytes))
    if len(shards) == 1:
        save_file(shards[0], folder / WEIGHTS, metadata={"format": "pt"})
    else:
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, start=1):
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            save_file(shard, folder / name, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, name)
        total_size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        _write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    _write_json(folder / "config.json", official)


def _shards(named_tensors: Iterator[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named_tensors:
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
