"""Block Attention Residuals in plain PyTorch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from k3lab.ops.rms_norm.reference import inverse_rms, rms_norm, widened


class DepthStream:
    """What replaces the residual stream: the finished blocks, and the partial sum of the block under way.

    Site `i` comes before sublayer `i`, and one more site follows the last sublayer. Call `read`, pass the
    sublayer's output to `write`, and end with one more `read`.
    """

    def __init__(
        self,
        embedding: Tensor,
        queries: Sequence[Tensor],
        gains: Sequence[Tensor],
        block_sizes: Sequence[int],
        eps: float,
    ) -> None:
        self.queries, self.gains, self.eps = list(queries), list(gains), eps
        self.block_starts = list(accumulate(block_sizes, initial=0))
        self.dtype = embedding.dtype
        self.blocks = [embedding]
        self.partial: Tensor | None = None
        self.site = 0

    def read(self) -> Tensor:
        """[tokens, width]: the next site's mixture after its RMSNorm, in the embedding's dtype."""
        return rms_norm(self._mix(), self.gains[self.site], self.eps).to(self.dtype)

    def write(self, output: Tensor) -> None:
        """Add a sublayer's output to the partial sum, and move to the next site."""
        self._advance(output)
        output = output.to(self.dtype)
        self.partial = output if self.partial is None else self.partial + output
        if self.site in self.block_starts:
            self.blocks.append(self.partial)
            self.partial = None

    def mixture(self) -> Tensor:
        """[tokens, width]: the next site's mixture before its RMSNorm."""
        return self._mix().to(self.dtype)

    @torch.no_grad()
    def weights(self) -> Tensor:
        """[tokens, sources]: the next site's softmax over the embedding, the finished blocks and the partial sum."""
        return self._softmax(widened(torch.stack(self.sources()))).squeeze(-1).T

    def sources(self) -> list[Tensor]:
        return self.blocks if self.partial is None else [*self.blocks, self.partial]

    def _advance(self, output: Tensor) -> None:
        if self.site == self.block_starts[-1]:
            raise ValueError(f"all {self.site} sublayers have written to this stream already")
        if output.shape != self.blocks[0].shape:
            raise ValueError(
                f"sublayer {self.site} returned shape {list(output.shape)}, expected {list(self.blocks[0].shape)}"
            )
        self.site += 1

    def _mix(self) -> Tensor:
        sources = self.sources()
        if len(sources) == 1:
            return widened(sources[0])
        values = widened(torch.stack(sources))
        return (self._softmax(values) * values).sum(0)

    def _softmax(self, values: Tensor) -> Tensor:
        # Not a matrix product, which autocast would round to bfloat16.
        products = (values * self.queries[self.site]).sum(-1, keepdim=True)
        return (products * inverse_rms(values, self.eps)).softmax(0)
