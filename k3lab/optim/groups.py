"""Which parameter gets which optimizer, weight decay and learning rate."""

from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from k3lab.errors import UserError
from k3lab.model import K3, Plugin
from k3lab.model.kda import KimiDeltaAttention
from k3lab.model.mla import GatedMLA
from k3lab.model.moe import Experts, Router
from k3lab.optim.config import OptimConfig
from k3lab.optim.muon import Muon


def build_optimizer(model: K3, config: OptimConfig) -> torch.optim.Optimizer:
    """The optimizer of `config` over the parameters that need gradients. Each group keeps its `peak_lr`."""
    groups = parameter_groups(model, config)
    if isinstance(config.optimizer, Plugin):
        for group in groups:
            # On CUDA, torch's optimizers would put sharded and whole parameters in one list, which DTensor refuses.
            if any(isinstance(param, DTensor) for param in group["params"]):
                group["foreach"] = False
        return config.optimizer.build(groups, lr=config.lr)
    return Muon(groups, lr=config.lr, momentum=config.momentum, betas=config.betas, eps=config.eps)


def parameter_groups(model: K3, config: OptimConfig) -> list[dict[str, Any]]:
    matrices = _matrices(model)
    # The tables and the write strength's few rows are matrices too, but not maps between hidden spaces.
    for_adamw = {model.embed_tokens.weight, model.lm_head.weight}
    for_adamw |= {module.b_proj.weight for module in model.modules() if isinstance(module, KimiDeltaAttention)}
    heads = _head_blocks(model) if config.per_head else {}

    members: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for name, param in model.named_parameters():
        if param.requires_grad:
            pattern = next((pattern for pattern in config.lr_by_name if fnmatchcase(name, pattern)), None)
            decays = param in matrices or param in for_adamw
            muon = config.optimizer != "adamw" and param in matrices and param not in for_adamw
            members[pattern, decays, muon, heads.get(param) if muon else None].append(param)
    # Grouped by role and not by value, so that a saved state still fits when a rate or the decay changes.
    return [
        {
            "params": params,
            **dict.fromkeys(("lr", "peak_lr"), config.lr_by_name.get(pattern, config.lr)),
            "weight_decay": config.weight_decay if decays else 0.0,
            "algorithm": "muon" if muon else "adamw",
            "row_blocks": row_blocks,
        }
        for (pattern, decays, muon, row_blocks), params in members.items()
    ]


def apply_name_patterns(model: nn.Module, config: OptimConfig) -> None:
    """Freeze what `config.freeze` names. A pattern that matches nothing is a mistake, here and in `lr_by_name`."""
    named = dict(model.named_parameters())
    _check_patterns("optim.freeze", config.freeze, named)
    _check_patterns("optim.lr_by_name", config.lr_by_name, named)
    for name, param in named.items():
        if any(fnmatchcase(name, pattern) for pattern in config.freeze):
            param.requires_grad_(False)
    if not any(param.requires_grad for param in named.values()):
        raise UserError("optim.freeze leaves no parameter to train")


def _check_patterns(key: str, patterns: Iterable[str], named: dict[str, nn.Parameter]) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in named):
            prefixes = {
                ".".join(name.split(".")[:depth]) + ".*" for name in named for depth in range(1, name.count(".") + 1)
            }
            (nearest,) = get_close_matches(pattern, [*named, *sorted(prefixes)], n=1, cutoff=0)
            raise UserError(f"{key}: {pattern!r} matches no parameter; did you mean {nearest!r}?")


def _matrices(model: nn.Module) -> set[Tensor]:
    """Weights that act as linear maps. Depthwise filters, gains and position tables do not."""
    found: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.Linear | Router) or (isinstance(module, nn.Conv2d) and module.groups == 1):
            found.add(module.weight)
        elif isinstance(module, Experts):
            found.update(module.parameters())
    return found


def _head_blocks(model: K3) -> dict[Tensor, tuple[int, ...]]:
    """The rows of one head in each attention projection, part by part."""
    blocks: dict[Any, tuple[int, ...]] = {}
    for module in model.modules():
        if isinstance(module, KimiDeltaAttention):
            for layer in (module.q_proj, module.k_proj, module.v_proj, module.f_b_proj, module.g_proj):
                blocks[layer.weight] = (module.head_dim,)
        elif isinstance(module, GatedMLA):
            blocks[module.q_proj.weight] = (module.content_dim, module.shared_dim)
            blocks[module.kv_b_proj.weight] = (module.content_dim, module.value_dim)
            blocks[module.kv_a_proj_with_mqa.weight] = (module.latent_dim, module.shared_dim)
            if module.g_proj is not None:
                blocks[module.g_proj.weight] = (module.value_dim,)
    if vision := model.config.vision_config:
        blocks |= {
            param: (vision.head_dim,) for name, param in model.named_parameters() if name.endswith("wqkv.weight")
        }
    return blocks
