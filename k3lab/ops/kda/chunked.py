"""KDA's chunkwise form in vectorised PyTorch: the path on CPUs and Apple silicon.

Documents are cut into 16-token chunks. Everything inside a chunk is computed for all chunks at once; only the state
is carried in a loop, whose step `s` advances every document that has an `s`-th chunk.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.ops.documents import Documents

CHUNK = 16


class Schedule(NamedTuple):
    """Chunks ordered by step, then longest document first, so that each step's documents are a prefix of the last's."""

    longest_first: Tensor  # [documents]
    rank: Tensor  # [documents]: the inverse of longest_first
    documents_per_step: list[int]
    slots: Tensor  # [tokens]: each token's row among the padded chunks


def _schedule(documents: Documents) -> Schedule:
    chunks, longest_first = (-(-documents.lengths // CHUNK)).sort(descending=True, stable=True)
    rank = longest_first.argsort()
    per_step = len(documents) - chunks.bincount().cumsum(0)[:-1]
    owner = torch.repeat_interleave(documents.lengths)
    position = torch.arange(documents.num_tokens, device="cpu") - documents.offsets[owner]
    chunk = (per_step.cumsum(0) - per_step)[position // CHUNK] + rank[owner]
    slots = chunk * CHUNK + position % CHUNK
    return Schedule(
        documents.to_device(longest_first), documents.to_device(rank), per_step.tolist(), documents.to_device(slots)
    )


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    documents: Documents,
    initial_state: Tensor | None,
    *,
    bounded: bool,
) -> tuple[Tensor, Tensor]:
    """The same function as `reference.recurrence`. `bounded` promises that g is at least MIN_LOWER_BOUND."""
    _, heads, width = q.shape
    schedule = documents.table(_schedule)
    steps = schedule.documents_per_step

    def cut(x: Tensor) -> Tensor:
        """To [chunks, heads, CHUNK, ...]. Padding has g = 0 and β = 0, which leaves the state alone."""
        padded = x.new_zeros(sum(steps) * CHUNK, *x.shape[1:]).index_copy_(0, schedule.slots, x)
        return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()

    q, k, v, g, beta = cut(q), cut(k), cut(v), cut(g), cut(beta[..., None])
    G = g.cumsum(-2)
    qk, kk, k_to_end = _factored_scores(q, k, G) if bounded else _pairwise_scores(q, k, g)
    from_start = G.exp()
    identity = torch.eye(CHUNK, dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(beta * kk.tril(-1), identity, upper=False, unitriangular=True)
    solve = inverse * beta.mT

    if initial_state is None:
        state = q.new_zeros(len(documents), heads, width, width)
    else:
        state = initial_state.to(q.dtype).index_select(0, schedule.longest_first)
    reads, writes, finished = [], [], []
    per_chunk = (q * from_start, solve @ (k * from_start), solve @ v, k_to_end.mT, from_start[..., -1, :, None])
    for query, w, u, key, decay in zip(*(x.split(steps) for x in per_chunk), strict=True):
        if len(query) < len(state):
            state, done = state.split([len(query), len(state) - len(query)])
            finished.append(done)
        reads.append(query @ state)
        writes.append(u - w @ state)
        state = torch.addcmul(key @ writes[-1], decay, state)

    out = torch.cat(reads) + qk.tril() @ torch.cat(writes)
    final_state = torch.cat([state, *reversed(finished)]).index_select(0, schedule.rank)
    return out.transpose(1, 2).flatten(0, 1).index_select(0, schedule.slots), final_state


def _factored_scores(q: Tensor, k: Tensor, G: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Decayed q·k and k·k as matrix products, valid on and below the diagonal, and keys decayed to the chunk's end."""
    # From the middle, each factor spans half the exponent's range, which leaves room for small gradients.
    since_middle = (G - G[..., CHUNK // 2 - 1, None, :].detach()).exp()
    columns = (k * (G[..., CHUNK // 2 - 1, None, :].detach() - G).exp()).mT
    return (q * since_middle) @ columns, (k * since_middle) @ columns, k * (G[..., -1:, :] - G).exp()


def _pairwise_scores(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for any decay. Each pair sums its own g: a difference of running sums would lose small ones to large."""
    later = F.pad(g.new_ones(CHUNK - 1, CHUNK - 1).tril(), (0, 1, 1, 0)).bool()
    decayed_keys = k[..., None, :, :] * torch.where(later[..., None], g[..., None, :], 0).cumsum(-3).exp()
    qk, kk = (decayed_keys @ torch.stack([q, k], -1)).unbind(-1)
    return qk, kk, decayed_keys[..., -1, :, :]
