"""Causal attention within packed documents in PyTorch: documents of like length are padded into one batch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.ops.documents import Documents
from k3lab.ops.rms_norm.reference import widened

SHORTEST_BATCH = 32
LOGITS_AT_ONCE = 2**24


class Batches(NamedTuple):
    """Padding follows each document, where causality hides it, and repeats the document's last token."""

    shapes: list[tuple[int, int]]  # documents and padded length of each batch
    tokens: Tensor  # [slots]: the token in each slot
    slots: Tensor  # [tokens]: the slot of each token


def batch_by_length(documents: Documents) -> Batches:
    size_classes = documents.lengths.clamp_min(SHORTEST_BATCH).double().log2().ceil()
    shapes, tokens, is_real = [], [], []
    for size_class in size_classes.unique():
        members = size_classes == size_class
        starts, lengths = documents.offsets[:-1][members, None], documents.lengths[members, None]
        positions = torch.arange(int(lengths.max()), device="cpu")
        shapes.append((len(starts), len(positions)))
        tokens.append((starts + positions.minimum(lengths - 1)).flatten())
        is_real.append((positions < lengths).flatten())
    token, real = torch.cat(tokens), torch.cat(is_real)
    slots = real.nonzero().squeeze(1)[token[real].argsort()]
    return Batches(shapes, *(documents.to_device(table) for table in (token, slots)))


def causal_attention(
    q: Tensor,
    k: Tensor,
    shared_key: Tensor,
    v: Tensor,
    documents: Documents,
    *,
    max_logits: bool = False,
    token_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    batches = documents.table(batch_by_length)
    value_width, scale = v.shape[2], q.shape[2] ** -0.5
    # PyTorch's CPU kernel holds no [length, length] matrix, but only if all three widths agree.
    width = max(q.shape[2], value_width)

    def batched(x: Tensor) -> list[Tensor]:
        parts = x.index_select(0, batches.tokens).split([count * length for count, length in batches.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, batches.shapes, strict=True)]

    def by_head(x: Tensor) -> list[Tensor]:
        return [
            part.transpose(1, 2) for part in batched(x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])))
        ]

    keys = torch.cat([k, shared_key[:, None].expand(-1, k.shape[1], -1)], -1)
    query_batches, key_batches = by_head(q), by_head(keys)
    outputs = [
        F.scaled_dot_product_attention(*batch, is_causal=True, scale=scale).transpose(1, 2).flatten(0, 1)
        for batch in zip(query_batches, key_batches, by_head(v), strict=True)
    ]
    out = torch.cat(outputs)[..., :value_width].index_select(0, batches.slots)
    if not max_logits:
        return out, None
    maxima = torch.cat([row_maxima(*batch) for batch in zip(query_batches, key_batches, strict=True)])
    return out, largest_by_head(maxima[batches.slots] * scale, token_mask)


@torch.no_grad()
def row_maxima(q: Tensor, k: Tensor) -> Tensor:
    """[documents · length, heads]: each query's largest product with a visible key, a few rows at a time."""
    count, heads, length, _ = q.shape
    rows = max(1, LOGITS_AT_ONCE // (count * heads * length))
    q, k, maxima = widened(q), widened(k), []
    with torch.autocast(q.device.type, enabled=False):
        for start in range(0, length, rows):
            logits = q[:, :, start : start + rows] @ k[:, :, : start + rows].mT
            future = logits.new_full(logits.shape[2:], -torch.inf).triu_(start + 1)
            maxima.append(logits.add_(future).amax(-1))
    return torch.cat(maxima, -1).transpose(1, 2).flatten(0, 1)


def largest_by_head(maxima: Tensor, token_mask: Tensor | None) -> Tensor:
    """[heads] from [tokens, heads]."""
    if token_mask is not None:
        maxima = maxima.where(token_mask[:, None], -torch.inf)
    return maxima.amax(0).float()


def sigmoid_gate(x: Tensor, gate_logits: Tensor) -> Tensor:
    return x * gate_logits.sigmoid()
