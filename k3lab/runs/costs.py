"""What a recipe will cost, worked out on a model that has shapes and no storage."""

import os
from dataclasses import dataclass

import torch

from k3lab.config.schema import Recipe
from k3lab.errors import UserError
from k3lab.model import K3, ModelConfig
from k3lab.model.accounting import TrainingFlops, count_parameters
from k3lab.optim.groups import apply_name_patterns, parameter_groups


@dataclass(frozen=True)
class Costs:
    parameters: int  # This and the next count the language model alone.
    active_parameters: int
    vision_parameters: int
    mtp_parameters: int
    trainable_parameters: int
    tokens_per_step: int  # On one device.
    flops_per_token: float
    memory_bytes: dict[str, int]


def estimate_costs(recipe: Recipe) -> Costs:
    with torch.device("meta"):
        model = K3(recipe.model)
    apply_name_patterns(model, recipe.optim)
    count = count_parameters(model)
    trained = moments = 0
    for group in parameter_groups(model, recipe.optim):
        size = sum(parameter.numel() for parameter in group["params"])
        trained += size
        moments += size if group["algorithm"] == "muon" else 2 * size

    tokens = recipe.data.batch_size * recipe.data.seq_len
    if recipe.rl:  # At most, since few trajectories reach the limit.
        tokens = tokens * recipe.rl.group_size // recipe.trainer.get("accumulate_grad_batches", 1)
    activation_bytes = 4 if str(recipe.trainer.get("precision")).startswith("32") else 2
    activations = tokens * _activations_per_token(recipe.model, recipe.run.activation_checkpointing)
    return Costs(
        parameters=count.total,
        active_parameters=count.active,
        vision_parameters=count.vision,
        mtp_parameters=count.mtp,
        trainable_parameters=trained,
        tokens_per_step=tokens * recipe.trainer.get("accumulate_grad_batches", 1),
        flops_per_token=TrainingFlops(model).per_token(recipe.data.seq_len),
        memory_bytes={
            "weights": 4 * count.everything,
            "gradients": 4 * trained,
            "optimizer": 4 * moments,
            "activations": activation_bytes * activations,
        },
    )


def refuse_what_cannot_fit(costs: Costs, device: torch.device) -> None:
    """Only the exact part of the estimate counts, so nothing that would have run is refused."""
    needed = sum(size for part, size in costs.memory_bytes.items() if part != "activations")
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise UserError(
            f"this model's weights, gradients and optimizer state take {format_bytes(needed)}, and the {device.type} "
            f"device has {format_bytes(available)}. Extend a smaller size, such as model/nano or model/tiny"
        )


def format_bytes(size: float) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB")):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e6:.1f} MB"


def _activations_per_token(config: ModelConfig, checkpointing: bool) -> int:
    """Roughly how many values the backward pass keeps for a text token. A plug-in counts as a dense layer."""
    kda = config.linear_attn_config
    head = config.qk_nope_head_dim + config.qk_rope_head_dim
    latent = config.routed_expert_hidden_size or config.hidden_size
    experts = config.num_experts_per_token + config.num_shared_experts
    inner = {
        "kda": 12 * kda.num_heads * kda.head_dim,
        "mla": config.num_attention_heads * (2 * head + 4 * config.v_head_dim),
        "dense": 3 * config.intermediate_size,
        "moe": 3 * experts * config.moe_intermediate_size + 2 * (config.num_experts_per_token + 1) * latent,
    }
    sublayers = [inner[part if isinstance(part, str) else "dense"] for part in (*config.mixers, *config.feed_forwards)]
    return 3 * config.hidden_size * len(sublayers) + (max(sublayers) if checkpointing else sum(sublayers))
