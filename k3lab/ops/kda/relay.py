"""KDA on one slice of a longer stream.

A slice acts on the state that enters it as an affine map, S ← M S + Z, and on the state's gradient as Γ ← Mᵀ Γ + D,
where D comes from the slice's own outputs. Each slice finds its maps alone, and a `Relay` composes the others'.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from k3lab.ops.documents import Documents
from k3lab.ops.kda.chunked import chunked


class Relay(Protocol):
    """All tensors are [heads, width, width]. M need only be right for a slice that lies within one document."""

    def state(self, transition: Tensor, offset: Tensor, /) -> Tensor:
        """Given M and Z, the state that enters this slice's first document."""

    def gradient(self, transition: Tensor, offset: Tensor, /) -> Tensor:
        """Given Mᵀ and D, the gradient of the state that leaves its last document."""


def compose(transitions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The one map that equals these, applied from first to last: (M₂ M₁, M₂ Z₁ + Z₂)."""
    both = torch.cat([transitions[0], offsets[0]], -1)
    with torch.autocast(both.device.type, enabled=False):
        for transition, offset in zip(transitions[1:], offsets[1:], strict=True):
            both = transition @ both
            both[..., -offset.size(-1) :] += offset
    transition, offset = both.chunk(2, -1)
    return transition, offset


def chunked_with_relay(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents, relay: Relay, *, bounded: bool
) -> Tensor:
    """The state is widened by the identity and v by zeros, so that one pass also finds how outputs depend on S."""
    _, heads, width = q.shape
    start = q.new_zeros(len(documents), heads, width, 2 * width)
    start[0, ..., :width] = torch.eye(width, dtype=q.dtype, device=q.device)
    out, final = chunked(q, k, torch.cat([torch.zeros_like(v), v], -1), g, beta, documents, start, bounded=bounded)
    reads, out = out.chunk(2, -1)
    return out + torch.einsum("thk,hkv->thv", reads, _EnteringState.apply(*final[-1].chunk(2, -1), relay))


class _EnteringState(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transition: Tensor, offset: Tensor, relay: Relay) -> Tensor:
        ctx.relay, state = relay, relay.state(transition, offset)
        ctx.save_for_backward(transition, state)
        return state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_state: Tensor) -> tuple[Tensor, Tensor, None]:
        transition, state = ctx.saved_tensors
        d_leaving = ctx.relay.gradient(transition.mT, d_state)
        return d_leaving @ state.mT, d_leaving, None
