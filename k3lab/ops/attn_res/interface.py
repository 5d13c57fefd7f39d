"""The entry point of Attention Residuals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from k3lab.ops.attn_res.reference import DepthStream
from k3lab.ops.attn_res.tiling import MAX_WIDTH
from k3lab.ops.dispatch import use_triton


def depth_stream(
    embedding: Tensor,
    queries: Tensor | Sequence[Tensor],
    gains: Tensor | Sequence[Tensor],
    block_sizes: Sequence[int],
    eps: float,
) -> DepthStream:
    """Start one forward pass through Block Attention Residuals.

    Args:
        embedding: [tokens, width], a source of its own. Its dtype is the stream's.
        queries: [sites, width], each site's pseudo-query multiplied by the gain of its key norm.
        gains: [sites, width], the gain of the RMSNorm that follows each site's mixture.
        block_sizes: sublayers in each block; all ones is Full AttnRes. There are `sum(block_sizes) + 1` sites.
        eps: of both norms.
    """
    sites = sum(block_sizes) + 1
    if any(size < 1 for size in block_sizes):
        raise ValueError(f"every block needs a sublayer, got block sizes {list(block_sizes)}")
    queries, gains = (rows if isinstance(rows, Tensor) else torch.stack(list(rows)) for rows in (queries, gains))
    if embedding.dim() != 2 or not queries.shape == gains.shape == (sites, embedding.shape[1]):
        raise ValueError(
            f"expected a [tokens, width] embedding with [{sites}, width] queries and gains, "
            f"got {list(embedding.shape)}, {list(queries.shape)} and {list(gains.shape)}"
        )
    if use_triton("attn_res", embedding, _obstacle(embedding)):
        from k3lab.ops.attn_res.fused import FusedDepthStream

        return FusedDepthStream(embedding, queries, gains, block_sizes, eps)
    return DepthStream(embedding, queries, gains, block_sizes, eps)


def _obstacle(embedding: Tensor) -> str | None:
    if embedding.shape[1] > MAX_WIDTH:
        return f"a row of width {embedding.shape[1]} does not fit in registers (at most {MAX_WIDTH})"
    if embedding.dtype == torch.float16:
        return "float16 lacks the range to recover a mixture from its normalised form"
    return None
