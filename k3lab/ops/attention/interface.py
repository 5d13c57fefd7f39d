"""The entry points of MLA's attention and output gate."""

from torch import Tensor

from k3lab.ops.attention import reference
from k3lab.ops.documents import Documents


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
    return reference.causal_attention(q, k, shared_key, v, documents, max_logits=max_logits, token_mask=token_mask)


def sigmoid_gate(x: Tensor, gate_logits: Tensor) -> Tensor:
    """σ(gate_logits) ⊙ x, for two tensors of one shape."""
    return reference.sigmoid_gate(x, gate_logits)
