"""The entry points of MLA's attention and output gate."""

from torch import Tensor

from k3lab.ops.attention import reference
from k3lab.ops.dispatch import use_triton
from k3lab.ops.documents import Documents

MAX_WIDTHS = (128, 64, 128)  # content, shared, value


def causal_attention(
    q: Tensor,
    kv: Tensor,
    shared_key: Tensor,
    documents: Documents,
    *,
    max_logits: bool = False,
    token_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Causal softmax attention that stays within each document. Head h's key is [k_h; shared_key].

    Args:
        q: [tokens, heads, content + shared]. Logits are scaled by (content + shared)^(-1/2).
        kv: [tokens, heads, content + value], each head's k and then its v.
        shared_key: [tokens, shared].
        documents: the boundaries.
        max_logits: whether to measure each head's largest logit, for QK-Clip.
        token_mask: [tokens] bool, the queries that count towards the largest logit; all of them by default.

    Returns:
        The output [tokens, heads, value], and the largest logits [heads] in float32 (-inf where no query counts)
        or None.
    """
    content, shared = q.shape[2] - shared_key.shape[1], shared_key.shape[1]
    widths = content, shared, kv.shape[2] - content
    if kv.shape[:2] != q.shape[:2] or not len(q) == len(shared_key) == documents.num_tokens or min(widths) < 0:
        shapes = ", ".join(str(list(x.shape)) for x in (q, kv, shared_key))
        raise ValueError(f"q, kv and shared_key do not fit each other and {documents.num_tokens} tokens: {shapes}")
    if not use_triton("attention", q, _obstacle(widths)):
        k, v = kv.split([content, widths[2]], -1)
        return reference.causal_attention(q, k, shared_key, v, documents, max_logits=max_logits, token_mask=token_mask)

    from k3lab.ops.attention.flash import FlashAttention

    out, maxima = FlashAttention.apply(q, kv.to(q.dtype), shared_key.to(q.dtype), documents)
    return out, reference.largest_by_head(maxima, token_mask) if max_logits else None


def sigmoid_gate(x: Tensor, gate_logits: Tensor) -> Tensor:
    """σ(gate_logits) ⊙ x, for two tensors of one shape."""
    if x.shape != gate_logits.shape:
        raise ValueError(f"a gate of shape {list(gate_logits.shape)} does not fit {list(x.shape)}")
    if not use_triton("sigmoid_gate", x):
        return reference.sigmoid_gate(x, gate_logits)

    from k3lab.ops.attention import gate

    return gate.sigmoid_gate(x, gate_logits)


def _obstacle(widths: tuple[int, int, int]) -> str | None:
    if all(0 < width <= limit for width, limit in zip(widths, MAX_WIDTHS, strict=True)):
        return None
    return f"content, shared and value widths must lie between 1 and {MAX_WIDTHS}, got {widths}"
