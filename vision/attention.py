"""Bidirectional attention inside each packed item, with no padding and no mask."""

from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from .layout import upload


class AttentionPath(NamedTuple):
    backend: str  # "varlen": one fused call for all items; "sdpa": one call per distinct length
    reason: str


def attention_path(device: torch.device, dtype: torch.dtype, head_dim: int) -> AttentionPath:
    if device.type != "cuda":
        return AttentionPath("sdpa", f"the device is {device.type}")
    if dtype not in (torch.bfloat16, torch.float16):
        return AttentionPath("sdpa", f"flash attention needs half precision, not {dtype}")
    if head_dim % 8 or head_dim > 256:
        return AttentionPath("sdpa", f"flash attention needs a head width in 8, 16, ..., 256, not {head_dim}")
    if not torch.backends.cuda.is_flash_attention_available():
        return AttentionPath("sdpa", "this build of PyTorch has no flash attention")
    if torch.cuda.get_device_capability(device) < (8, 0):
        return AttentionPath("sdpa", "the GPU is older than Ampere")
    return AttentionPath("varlen", "CUDA in half precision; PyTorch picks FlashAttention or cuDNN")


class PackedAttention:
    """Attention over items of the given `lengths`, which ascend. q, k, v and the result are [patches, heads, width]."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.boundaries = upload(np.append(0, lengths.cumsum()).astype(np.int32), device)
        distinct, counts = np.unique(lengths, return_counts=True)
        self.group_lengths: list[int] = distinct.tolist()
        self.group_patches: list[int] = (distinct * counts).tolist()

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if attention_path(q.device, q.dtype, q.shape[-1]).backend == "varlen":
            return self.varlen(q, k, v)
        return self.sdpa(q, k, v)

    def varlen(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        longest = self.group_lengths[-1]
        return cast(torch.Tensor, varlen_attn(q, k, v, self.boundaries, self.boundaries, longest, longest))

    def sdpa(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        outputs = []
        for length, *group in zip(self.group_lengths, *(x.split(self.group_patches) for x in (q, k, v)), strict=True):
            queries, keys, values = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in group)
            outputs.append(F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)
