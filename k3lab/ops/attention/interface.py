"""The entry points of MLA's attention and output gate."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from k3lab.ops.attention import reference
from k3lab.ops.card import card
from k3lab.ops.dispatch import use_triton
from k3lab.ops.documents import Documents

MAX_WIDTHS = (128, 64, 128)  # content, shared, value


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
    """Causal softmax attention that stays within each document. Head h's key is [k_h; shared_key].

    Args:
        q: [tokens, heads, content + shared]. Logits are scaled by (content + shared)^(-1/2).
        k: [tokens, heads, content].
        shared_key: [tokens, shared].
        v: [tokens, heads, value].
        documents: the boundaries.
        max_logits: whether to measure each head's largest logit, for QK-Clip.
        token_mask: [tokens] bool, the queries that count towards the largest logit; all of them by default.

    Returns:
        The output [tokens, heads, value], and the largest logits [heads] in float32 (-inf where no query counts)
        or None.
    """
    tokens, heads, widths = documents.num_tokens, k.shape[1], (k.shape[2], shared_key.shape[1], v.shape[2])
    if (
        q.shape != (tokens, heads, sum(widths[:2]))
        or v.shape[:2] != q.shape[:2]
        or {len(k), len(shared_key)} != {tokens}
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, shared_key, v))
        raise ValueError(f"q, k, shared_key and v do not fit each other and {tokens} tokens: {shapes}")
    if not use_triton("attention", q, _obstacle(widths)):
        return reference.causal_attention(q, k, shared_key, v, documents, max_logits=max_logits, token_mask=token_mask)

    from k3lab.ops.attention.flash import FlashAttention

    out, maxima = FlashAttention.apply(q, k.to(q.dtype), shared_key.to(q.dtype), v.to(q.dtype), documents)
    return out, reference.largest_by_head(maxima, token_mask) if max_logits else None


def sigmoid_gate(x: Tensor, gate_logits: Tensor) -> Tensor:
    """σ(gate_logits) ⊙ x, for two tensors of one shape."""
    if x.shape != gate_logits.shape:
        raise ValueError(f"a gate of shape {list(gate_logits.shape)} does not fit {list(x.shape)}")
    if not use_triton("sigmoid_gate", x):
        return reference.sigmoid_gate(x, gate_logits)

    from k3lab.ops.attention.gate import SigmoidGate

    return SigmoidGate.apply(x, gate_logits)


def _obstacle(widths: tuple[int, int, int]) -> str | None:
    if all(0 < width <= limit for width, limit in zip(widths, MAX_WIDTHS, strict=True)):
        return None
    return f"content, shared and value widths must lie between 1 and {MAX_WIDTHS}, got {widths}"


def _attend_with_cudnn(q: Tensor, k: Tensor, shared_key: Tensor, v: Tensor, rows: int) -> Tensor:
    batch = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (q, reference.whole_keys(k, shared_key), v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*batch, is_causal=True).transpose(1, 2).flatten(0, 1)
