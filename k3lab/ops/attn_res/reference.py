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
        self, embedding: Tensor, queries: Tensor, gains: Tensor, block_sizes: Sequence[int], eps: float
    ) -> None:
        self.queries, self.gains, self.eps = queries, gains, eps
        self.block_starts = list(accumulate(block_sizes, initial=0))
        self.dtype = embedding.dtype
        self.blocks: list[Tensor] = []
        self.partial: Tensor | None = None
        self.site = 0
        self._scores_of_blocks: list[tuple[Tensor, ...]] = []
        self._gather(embedding)

    def read(self) -> Tensor:
        """[tokens, width]: the next site's mixture after its RMSNorm, in the embedding's dtype."""
        return rms_norm(self._mix(), self.gains[self.site], self.eps).to(self.dtype)

    def write(self, output: Tensor) -> None:
        """Add a sublayer's output to the partial sum, and move to the next site."""
        if self.site == self.block_starts[-1]:
            raise ValueError(f"all {self.site} sublayers have written to this stream already")
        if output.shape != self.blocks[0].shape:
            raise ValueError(
                f"sublayer {self.site} returned shape {list(output.shape)}, expected {list(self.blocks[0].shape)}"
            )
        self.site += 1
        self._gather(output.to(self.dtype))

    def mixture(self) -> Tensor:
        """[tokens, width]: the next site's mixture before its RMSNorm."""
        return self._mix().to(self.dtype)

    @torch.no_grad()
    def weights(self) -> Tensor:
        """[tokens, sources]: the next site's softmax over the embedding, the finished blocks and the partial sum."""
        return self._softmax().squeeze(-1).T

    def _gather(self, output: Tensor) -> None:
        self._keep(output if self.partial is None else self.partial + output)
        if self.partial is None:
            self._scores_of_blocks.append(self._score(self.blocks[-1], self.queries).unbind())

    def _keep(self, total: Tensor) -> None:
        if self.site in self.block_starts:
            self.blocks.append(total)
            self.partial = None
        else:
            self.partial = total

    def _mix(self) -> Tensor:
        first, *others = self.blocks if self.partial is None else [*self.blocks, self.partial]
        if not others:
            return widened(first)
        first_weight, *weights = self._softmax()
        mixture = first_weight * first
        for weight, source in zip(weights, others, strict=True):
            mixture = mixture.addcmul(weight, source)
        return mixture

    def _softmax(self) -> Tensor:
        """[sources, tokens, 1]"""
        scores = [scores[self.site] for scores in self._scores_of_blocks]
        # A subclass need not score its blocks ahead.
        unscored = self.blocks[len(scores) :] + ([] if self.partial is None else [self.partial])
        scores += [self._score(source, self.queries[self.site, None])[0] for source in unscored]
        return torch.stack(scores).softmax(0)

    def _score(self, source: Tensor, queries: Tensor) -> Tensor:
        """[queries, tokens, 1]: w · RMS(v) for each query w."""
        source = widened(source)
        with torch.autocast(source.device.type, enabled=False):
            return (queries.to(source.dtype) @ source.T).unsqueeze(-1) * inverse_rms(source, self.eps)
