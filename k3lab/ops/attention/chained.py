"""Attention for a draft in training, where every token begins a chain of guesses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from k3lab.ops.attention.reference import batch_by_length
from k3lab.ops.documents import Documents
from k3lab.ops.rms_norm.reference import widened

LOGITS_AT_ONCE = 2**26


def chained_attention(q: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], documents: Documents) -> Tensor:
    """Query t sees `keys[0]` up to t in its document, and of each later step row t alone."""
    q = q * q.shape[2] ** -0.5
    mixture, log_sum = _causal(q, keys[0], values[0], documents)
    weights = torch.stack([log_sum, *((widened(q) * key).sum(-1) for key in keys[1:])]).softmax(0)
    return (weights[..., None] * torch.stack([mixture, *values[1:]])).sum(0).to(q.dtype)


def _causal(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> tuple[Tensor, Tensor]:
    """The mixtures and log Σ exp(logit). No fused kernel has a gradient for the second."""
    batches, outs = documents.table(batch_by_length), []
    sizes = [count * length for count, length in batches.shapes]
    by_batch = zip(*(x.index_select(0, batches.tokens).split(sizes) for x in (q, k, v)), strict=True)
    for (count, length), batch in zip(batches.shapes, by_batch, strict=True):
        queries, keys, values = (x.unflatten(0, (count, length)).transpose(1, 2) for x in batch)
        rows = max(1, LOGITS_AT_ONCE // keys[..., 0].numel())
        parts = [
            checkpoint(_rows, part, keys, values, index * rows, use_reentrant=False, preserve_rng_state=False)
            for index, part in enumerate(queries.split(rows, 2))
        ]
        outs.append(torch.cat(parts, 2).transpose(1, 2).flatten(0, 1))
    both = torch.cat(outs).index_select(0, batches.slots)
    return both[..., :-1].to(v.dtype), both[..., -1]


def _rows(q: Tensor, k: Tensor, v: Tensor, first: int) -> Tensor:
    """For the queries from `first` on: each one's mixture, and after it the sum's logarithm."""
    end = first + q.shape[2]
    logits = widened(q @ k[:, :, :end].mT)
    logits = logits + logits.new_full(logits.shape[2:], -torch.inf).triu_(first + 1)
    log_sum = logits.logsumexp(-1, keepdim=True)
    return torch.cat([widened((logits - log_sum).exp().to(v.dtype) @ v[:, :, :end]), log_sum], -1)
