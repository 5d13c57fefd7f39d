"""The entry point of Attention Residuals."""

from collections.abc import Sequence

from torch import Tensor

from k3lab.ops.attn_res.reference import DepthStream


def depth_stream(
    embedding: Tensor, queries: Sequence[Tensor], gains: Sequence[Tensor], block_sizes: Sequence[int], eps: float
) -> DepthStream:
    """Start one forward pass through Block Attention Residuals.

    Args:
        embedding: [tokens, width], a source of its own. Its dtype is the stream's.
        queries: for each site, the [width] pseudo-query multiplied by the gain of its key norm.
        gains: for each site, the [width] gain of the RMSNorm that follows the mixture.
        block_sizes: sublayers in each block; all ones is Full AttnRes. There are `sum(block_sizes) + 1` sites.
        eps: of both norms.
    """
    sites = sum(block_sizes) + 1
    if any(size < 1 for size in block_sizes):
        raise ValueError(f"every block needs a sublayer, got block sizes {list(block_sizes)}")
    if len(queries) != sites or len(gains) != sites:
        raise ValueError(f"{sites} sites need a query and a gain each, got {len(queries)} and {len(gains)}")
    return DepthStream(embedding, queries, gains, block_sizes, eps)
