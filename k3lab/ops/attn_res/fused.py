"""The depth stream on Triton kernels: one autograd node per site, which keeps only its partial sum and its output."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.attn_res import backward, forward
from k3lab.ops.attn_res.reference import DepthStream
from k3lab.ops.attn_res.tiling import SITES_PER_PASS, tiling
from k3lab.ops.card import card
from k3lab.ops.projections import matmul_into
from k3lab.ops.sum_parts import sum_parts


class BlockGradient(NamedTuple):
    """A block's gradient from the sites at `first_site` and after."""

    grad: Tensor
    product_grads: Tensor  # [tokens, sites or a few more]: of each site's query · block
    first_site: int


@dataclass
class Ledger:
    """What the sites of one pass tell each other: a few numbers per token, and in backward their mixture gradients."""

    queries: Tensor  # [sites, width], in the stream's dtype
    scores: Tensor  # [blocks, sites + 1, tokens]
    statistics: Tensor  # [sites, forward.STATISTICS, tokens]
    mixture_grad_addresses: Tensor  # [sites]
    mixture_grads: list[Tensor] = field(default_factory=list)
    begun: BlockGradient | None = None  # of the next block that backward will reach

    def forget_gradients(self) -> None:
        self.mixture_grads, self.begun = [], None


class FusedDepthStream(DepthStream):
    """Each write runs the next site at once, since the two read the same memory."""

    def __init__(
        self, embedding: Tensor, queries: Tensor, gains: Tensor, block_sizes: Sequence[int], eps: float
    ) -> None:
        sites, blocks, (tokens, width) = len(queries), len(block_sizes) + 1, embedding.shape
        self._block_storage = embedding.new_empty(blocks, tokens, width)
        self._blocks_mixtures: list[Tensor] = []  # for the coming sites of this block
        self._parameters = torch.stack([queries.float(), gains.float()], 1)
        self._ledger = Ledger(
            queries=queries.detach().to(embedding.dtype).contiguous(),
            scores=self._parameters.new_empty(blocks, sites + 1, tokens),
            statistics=self._parameters.new_empty(sites, forward.STATISTICS.value, tokens),
            mixture_grad_addresses=embedding.new_empty(sites, dtype=torch.int64),
        )
        super().__init__(embedding, queries, gains, block_sizes, eps)

    def read(self) -> Tensor:
        return self._normalised

    def mixture(self) -> Tensor:
        return super().mixture() if self._final_mixture is None else self._final_mixture

    def _gather(self, output: Tensor) -> None:
        self._normalised, total, self._parameters, self._final_mixture = _Site.apply(
            output.contiguous(), self.partial, self._parameters, self
        )
        self._keep(total)

    def _open_block(self, output: Tensor, partial: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The site's normalised mixture, the block just finished, and at the last site the mixture itself."""
        index, sites, tokens = len(self.blocks), len(self.queries), len(output)
        block, tiles = self._block_storage[index].detach(), tiling(output).finish_block
        forward.finish_block[-(-tokens // tiles["ROWS"]), -(-(sites - self.site) // tiles["SITES"])](
            output, partial, block, self._parameters, self._ledger.scores[index], self._ledger.statistics,
            tokens, sites, self.site, self.eps, **tiles,
        )  # fmt: skip
        normalised, is_last = torch.empty_like(output), self.site == sites - 1
        self._mix_blocks(index + 1, normalised, keep_first=is_last)
        return normalised, block, self._blocks_mixtures.pop().detach() if is_last else None

    def _continue_block(self, output: Tensor, partial: Tensor | None) -> tuple[Tensor, Tensor, None]:
        """The site's normalised mixture and the new partial sum."""
        if not self._blocks_mixtures:
            self._mix_blocks(len(self.blocks), None, keep_first=True)
        tokens = len(output)
        normalised, tiles = torch.empty_like(output), tiling(output).merge_partial
        total = output if partial is None else torch.empty_like(output)
        forward.merge_partial[(tokens,)](
            output, partial, total, self._blocks_mixtures.pop(0), self._parameters, self._ledger.statistics,
            normalised, tokens, self.site, self.eps, **tiles,
        )  # fmt: skip
        return normalised, total, None

    def _mix_blocks(self, num_blocks: int, normalised: Tensor | None, keep_first: bool) -> None:
        sites, (_, tokens, width) = len(self.queries), self._block_storage.shape
        block_end = [*self.block_starts, sites][bisect_right(self.block_starts, self.site)]
        group_size, first_kept = min(block_end - self.site, SITES_PER_PASS), 0 if keep_first else 1
        mixtures = self._block_storage.new_empty(group_size - first_kept, tokens, width)
        forward.mix_blocks[(tokens,)](
            self._block_storage, self._ledger.scores, self._parameters, self._ledger.statistics, mixtures, normalised,
            tokens, sites, num_blocks, self.site, first_kept, group_size, self.eps, **tiling(mixtures).mix_blocks,
        )  # fmt: skip
        self._blocks_mixtures = list(mixtures.unbind())


class _Site(torch.autograd.Function):
    """A write and the read after it.

    A finished block has no edges to the sites that read it. The parameters pass through every site instead, which
    orders the backward pass: when the site that finished a block runs, all its readers have left their gradients
    in the ledger. The parameters' gradient travels back along the same chain, and each site fills in its part.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, partial: Tensor | None, parameters: Tensor, stream: FusedDepthStream
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        opens_block = stream.site in stream.block_starts
        normalised, total, mixture = (stream._open_block if opens_block else stream._continue_block)(output, partial)
        ctx.site, ctx.ledger, ctx.block = stream.site, stream._ledger, len(stream.blocks) if opens_block else None
        ctx.set_materialize_grads(False)
        previous = stream.blocks[-1].detach() if opens_block and len(stream.blocks) % 2 else None
        ctx.save_for_backward(normalised, total, previous, parameters)
        return normalised, total, parameters, mixture

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any,
        normalised_grad: Tensor | None,
        total_grad: Tensor | None,
        parameter_grads: Tensor | None,
        direct_mixture_grad: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor, None]:
        normalised, total, previous, parameters = ctx.saved_tensors
        ledger, (tokens, width) = ctx.ledger, total.shape
        if parameter_grads is None:  # The last site that this backward pass reaches.
            parameter_grads = torch.zeros_like(parameters)
            ledger.forget_gradients()
        if normalised_grad is None:
            normalised_grad = torch.zeros_like(normalised)

        tiles = tiling(total)
        programs = min(tokens, card(total.device).multiprocessors * tiles.residents)
        mixture_grad, shares = torch.empty_like(total), parameters.new_empty(programs, 2, width)
        partial, later_grad, grad = None, None, None
        if ctx.block is None:
            partial, later_grad, grad = total, _contiguous(total_grad), torch.empty_like(total)
        backward.site_backward[(programs,)](
            normalised, normalised_grad.contiguous(), _contiguous(direct_mixture_grad), partial, later_grad, parameters,
            ledger.statistics, mixture_grad, ledger.mixture_grad_addresses, grad, shares, tokens, ctx.site,
            **tiles.site_backward,
        )  # fmt: skip
        sum_parts(shares, out=parameter_grads[ctx.site])
        ledger.mixture_grads.append(mixture_grad)

        if grad is None:
            grad = _block_backward(total, previous, ctx.block, ctx.site, parameter_grads, ledger)
            if total_grad is not None:
                grad += total_grad
        if ctx.site == 0 or not ctx.needs_input_grad[2]:
            ledger.forget_gradients()
        return grad, grad if ctx.needs_input_grad[1] else None, parameter_grads, None


def _block_backward(
    block: Tensor, previous: Tensor | None, index: int, first_site: int, parameter_grads: Tensor, ledger: Ledger
) -> Tensor:
    """The block's gradient. Adds its share to its readers' queries, and begins the gradient of `previous`."""
    sites, tokens = len(parameter_grads), len(block)
    end_site = first_site + len(ledger.mixture_grads)

    def unwritten(site: int) -> BlockGradient:
        # Rows of whole 16 bytes, or cuBLAS is slow.
        return BlockGradient(torch.empty_like(block), block.new_empty(tokens, -(-sites // 8) * 8), site)

    begun, ledger.begun = ledger.begun, None if previous is None else unwritten(first_site)
    grad, product_grads, done_from = begun or unwritten(end_site)
    for_previous = (previous, ledger.scores[index - 1], *ledger.begun[:2]) if ledger.begun else (None,) * 4
    backward.block_backward[(tokens,)](
        block, ledger.scores[index], grad, product_grads, *for_previous, ledger.queries, ledger.statistics,
        ledger.mixture_grad_addresses, product_grads.stride(0), tokens, sites, first_site, done_from,
        BEGUN=begun is not None, **tiling(block).block_backward,
    )  # fmt: skip
    query_grads = matmul_into(torch.float32, product_grads.T, block)
    parameter_grads[first_site:end_site, 0].add_(query_grads[first_site:end_site])
    return grad


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
