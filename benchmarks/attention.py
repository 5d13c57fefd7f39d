"""One MLA layer's attention in `small`, against the peer's, which knows no documents and measures no logits.

Usage: python -m benchmarks.attention
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import peers
from k3lab.ops.attention import causal_attention
from k3lab.ops.documents import Documents

ROWS = {
    "whole rows": [peers.LENGTH],
    "mixed documents": [2000, 1100, 600, 250, 116, 30],
    "captions": [30] * 136 + [16],
}


def peer(q: Tensor, kv: Tensor, shared_key: Tensor) -> Tensor:
    k, v = kv.chunk(2, -1)
    k = torch.cat([k, shared_key[:, None].expand(-1, peers.HEADS, -1)], -1)
    q, k, v = (x.unflatten(0, (peers.BATCH, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)


def ours(documents: Documents, *inputs: Tensor) -> Tensor:
    return causal_attention(*inputs, documents, max_logits=True)[0]


def report(name: str, attend: Callable[..., Tensor]) -> None:
    tokens = peers.BATCH * peers.LENGTH
    q = peers.leaf(tokens, peers.HEADS, peers.HEAD_DIM + peers.SHARED_KEY_DIM)
    inputs = [q, peers.leaf(tokens, peers.HEADS, 2 * peers.HEAD_DIM), peers.leaf(tokens, peers.SHARED_KEY_DIM)]
    peers.report(name, lambda: attend(*inputs), inputs)


def main() -> None:
    report("peer, whole rows", peer)
    for name, lengths in ROWS.items():
        documents = Documents.from_lengths(lengths * peers.BATCH, "cuda")
        report(f"k3lab, {name}", partial(ours, documents))


if __name__ == "__main__":
    main()
