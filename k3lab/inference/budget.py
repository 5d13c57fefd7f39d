"""How an engine's memory is divided between KDA's states, one for each sequence, and MLA's pages."""

from typing import NamedTuple

import torch

from k3lab.model import ModelConfig
from k3lab.model.cache import PAGE

CPU_CACHE_BYTES = 4 * 2**30


class Budget(NamedTuple):
    slots: int  # States: of the sequences that run, and of those that are kept.
    tokens: int


def affordable(config: ModelConfig, dtype: torch.dtype, device: torch.device, slots: int, drafts: bool) -> Budget:
    """As many of `slots` as fit in half of the memory, and pages in all that they leave."""
    memory, kda, kda_layers = _memory(device), config.linear_attn_config, config.mixers.count("kda")
    recurrent = kda.head_dim * torch.promote_types(dtype, torch.float32).itemsize
    window = 3 * (kda.short_conv_kernel_size - 1) * dtype.itemsize
    slot_bytes = kda_layers * kda.num_heads * kda.head_dim * (recurrent + window)
    slot_bytes += drafts * config.hidden_size * dtype.itemsize
    paged_layers = max(1, len(config.mixers) - kda_layers + drafts)
    token_bytes = paged_layers * (config.kv_lora_rank + config.qk_rope_head_dim) * dtype.itemsize
    slots = max(1, min(slots, memory // 2 // max(1, slot_bytes)))
    pages = (memory - (slots + 1) * slot_bytes) // (PAGE * token_bytes) - 1  # Padding has a slot and a page.
    return Budget(slots, PAGE * max(1, pages))


def _memory(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_CACHE_BYTES
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + idle) // 2
