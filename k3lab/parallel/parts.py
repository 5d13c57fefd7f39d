"""How a layout sorts a model's parts. Training and the estimates both go by this."""

from typing import Any

from torch import nn

from k3lab.model import K3
from k3lab.model.feed_forward import GatedFeedForward
from k3lab.model.kda import KimiDeltaAttention
from k3lab.model.mla import GatedMLA
from k3lab.model.moe import Experts, LatentMoE, Router

PARTS = {KimiDeltaAttention: "kda", GatedMLA: "mla", LatentMoE: "moe", GatedFeedForward: "dense"}


def parts_of(model: K3) -> dict[nn.Module, str]:
    """Each sublayer's key in `MemoryConfig`. One of the user's own follows the part it derives from, or `dense`."""
    sublayers = [*model.backbone.sublayers, *(model.mtp.body.sublayers if model.mtp else ())]
    return {
        sublayer: next((name for kind, name in PARTS.items() if isinstance(sublayer, kind)), "dense")
        for sublayer in sublayers
    }


def sharded_parameters(model: K3) -> set[nn.Parameter]:
    """The language model's matrices."""
    found: set[Any] = {model.embed_tokens.weight, model.lm_head.weight}
    for module in (module for part in (model.backbone, model.mtp) if part for module in part.modules()):
        if isinstance(module, nn.Linear | Router):
            found.add(module.weight)
        elif isinstance(module, Experts):
            found.update(module.parameters())
    return found
