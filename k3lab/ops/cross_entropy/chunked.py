"""The head and its loss a chunk of tokens at a time, taking the gradients while each chunk's logits are at hand."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

CrossEntropy = Callable[[Tensor, Tensor, bool], Tensor]
"""`reference.cross_entropy_`, or its kernel."""

# Each chunk reads the head and adds to its gradient, so a GPU wants few; a CPU wants to stay near its caches.
GPU_LOGITS_PER_CHUNK = 2**28
LOGITS_PER_CHUNK = 2**22
MIN_TOKENS_PER_CHUNK = 256


def chunk_logits(hidden: Tensor, head: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's tokens and logits. The chunks share one buffer."""
    budget = GPU_LOGITS_PER_CHUNK if hidden.is_cuda else LOGITS_PER_CHUNK
    size = max(1, budget // len(head) // MIN_TOKENS_PER_CHUNK) * MIN_TOKENS_PER_CHUNK
    buffer = hidden.new_empty(min(size, len(hidden)), len(head))
    for start in range(0, len(hidden), size):
        tokens = slice(start, start + size)
        yield tokens, torch.mm(hidden[tokens], head.T, out=buffer[: len(hidden) - start])


@torch.no_grad()
def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor, cross_entropy_: CrossEntropy) -> Tensor:
    losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    for tokens, logits in chunk_logits(hidden, weight.to(hidden.dtype)):
        losses[tokens] = cross_entropy_(logits, targets[tokens], False)
    return losses


class SummedLoss(torch.autograd.Function):
    """The loss is a scalar, so its gradients are known in the forward pass up to one factor."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, cross_entropy_: CrossEntropy) -> Tensor:
        precise = torch.promote_types(hidden.dtype, torch.float32)
        head = weight.to(hidden.dtype)
        losses = hidden.new_empty(len(hidden), dtype=precise)
        d_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        d_weight = weight.new_zeros(weight.shape, dtype=precise) if ctx.needs_input_grad[1] else None
        for tokens, logits in chunk_logits(hidden, head):
            losses[tokens] = cross_entropy_(logits, targets[tokens], True)
            if d_hidden is not None:
                torch.mm(logits, head, out=d_hidden[tokens])
            if d_weight is not None:
                _add_product(d_weight, logits.T, hidden[tokens])
        ctx.save_for_backward(d_hidden, None if d_weight is None else d_weight.to(weight.dtype))
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * d_loss for gradient in ctx.saved_tensors), None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
