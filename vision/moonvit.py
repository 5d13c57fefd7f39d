"""The MoonViT-V2 tower: a transformer over packed patches at their native resolution."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import GELUTanh, RmsNorm
from torch import nn
from torch.utils.checkpoint import checkpoint

from .attention import PackedAttention
from .config import VisionConfig
from .layout import PatchLayout, merge, resample, upload

NORM_EPS = 2.0**-23  # PyTorch's default for float32, which the official code relies on
FREQUENCY_BASE = 10_000.0
INIT_STD = 0.02


def reset_layers(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.normal_(module.weight, std=INIT_STD)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, RmsNorm):
            module.reset_parameters()


def frequencies(count: int, device: torch.device) -> torch.Tensor:
    return FREQUENCY_BASE ** -(torch.arange(count, device=device, dtype=torch.float32) / count)


def rope_rotations(columns_and_rows: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Unit complex numbers [patches, head_dim / 2]: channel pairs turn by column and by row, alternately."""
    angles = columns_and_rows[:, None, :] * frequencies(head_dim // 4, columns_and_rows.device)[:, None]
    return torch.polar(torch.ones_like(angles), angles).flatten(1)


def rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """Apply RoPE to `x` [patches, heads, head_dim], in at least float32."""
    pairs = torch.view_as_complex(x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations[:, None]).flatten(-2).to(x.dtype)


class Positions(nn.Module):
    """A learned table stretched over each item's grid, plus fixed sinusoids for the frames of a clip."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        shape = config.init_pos_emb_height, config.init_pos_emb_width, config.vt_hidden_size
        self.weight = nn.Parameter(torch.empty(shape))
        self.init_std = config.pos_emb_init_std

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)

    def forward(self, layout: PatchLayout) -> torch.Tensor:
        positions = resample(self.weight[None], layout)
        if layout.grids[:, 0].max() > 1:
            device, width = positions.device, positions.shape[1]
            angles = upload(layout.frame[:, None], device) * frequencies(width // 2, device)
            in_clip = upload(layout.frames[:, None] > 1, device)
            positions = positions + in_clip * torch.cat([angles.sin(), angles.cos()], -1)
        return positions.to(self.weight.dtype)


class PatchEmbedding(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        size = config.patch_size
        self.proj = nn.Conv2d(3, config.vt_hidden_size, size, stride=size, bias=config.patch_embed_proj_bias)
        self.pos_emb = Positions(config)

    def forward(self, pixel_values: torch.Tensor, layout: PatchLayout) -> torch.Tensor:
        # On single patches the convolution is a matrix product, and cuDNN would plan anew for each patch count.
        weight = self.proj.weight.flatten(1)
        return F.linear(pixel_values.flatten(1).to(weight.dtype), weight, self.proj.bias) + self.pos_emb(layout)


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, hidden = config.vt_hidden_size, config.vt_intermediate_size
        self.head_dim = config.head_dim
        self.norm0 = RmsNorm(width, eps=NORM_EPS)
        self.wqkv = nn.Linear(width, 3 * config.qkv_hidden_size, bias=config.attn_bias)
        self.wo = nn.Linear(config.qkv_hidden_size, width, bias=config.attn_bias)
        self.norm1 = RmsNorm(width, eps=NORM_EPS)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc0=nn.Linear(width, hidden, bias=config.linear_bias),
                activation=GELUTanh(),
                fc1=nn.Linear(hidden, width, bias=config.linear_bias),
            )
        )

    def forward(self, x: torch.Tensor, rotations: torch.Tensor, attend: PackedAttention) -> torch.Tensor:
        q, k, v = self.wqkv(self.norm0(x)).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        # A view of v would keep the unrotated q and k alive until the backward pass.
        x = x + self.wo(attend(rotate(q, rotations), rotate(k, rotations), v.contiguous()).flatten(1))
        return x + self.mlp(self.norm1(x))


class Transformer(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.vt_num_hidden_layers))
        self.final_layernorm = RmsNorm(config.vt_hidden_size, eps=NORM_EPS)

    def forward(
        self, x: torch.Tensor, rotations: torch.Tensor, attend: PackedAttention, recompute: bool
    ) -> torch.Tensor:
        for block in self.blocks:
            x = (
                checkpoint(block, x, rotations, attend, use_reentrant=False)
                if recompute
                else block(x, rotations, attend)
            )
        return self.final_layernorm(x)


class MoonViT(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.width = config.vt_hidden_size
        self.patch_embed = PatchEmbedding(config)
        self.encoder = Transformer(config)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_layers(self)
        self.patch_embed.pos_emb.reset_parameters()

    def forward(self, pixel_values: torch.Tensor, layout: PatchLayout, recompute: bool) -> torch.Tensor:
        """[patches, 3, size, size] to [tokens, patches per token, width]."""
        x = self.patch_embed(pixel_values, layout)
        # Sorted by length, items of equal length form one batch without a copy in each block. Merging unsorts them.
        order = np.argsort(layout.lengths[layout.item], kind="stable")
        places = np.stack([layout.column, layout.row], 1)[order]
        rotations = rope_rotations(upload(places, x.device), self.config.head_dim)
        attend = PackedAttention(np.sort(layout.lengths), x.device)
        x = self.encoder(x.index_select(0, upload(order, x.device)), rotations, attend, recompute)
        return merge(x, layout, self.config.merge_kernel_size, order)
