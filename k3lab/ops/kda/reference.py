"""KDA as the paper defines it, one token at a time. The faster forms are checked against this one."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from k3lab.ops.documents import Documents

L2_EPS = 1e-6


def activate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay_logits: Tensor,
    beta_logits: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The recurrence's q, k, v, log-decay g and write strength β, in float32 or better."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    q = q * (torch.rsqrt(q.square().sum(-1, keepdim=True) + L2_EPS) * q.shape[-1] ** -0.5)
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + L2_EPS)
    z = decay_logits.to(dtype) + dt_bias.to(dtype).view(q.shape[1:])
    rate = A_log.to(dtype).exp()[:, None]
    g = -rate * F.softplus(z) if lower_bound is None else lower_bound * torch.sigmoid(rate * z)
    return q, k, v, g, beta_logits.to(dtype).sigmoid()


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Outputs [tokens, heads, width] and each document's final state [documents, heads, key, value]."""
    _, heads, width = q.shape
    tokens = zip(q, k, v, g, beta, strict=True)
    outputs, final_states = [], []
    for document, length in enumerate(documents.lengths.tolist()):
        state = q.new_zeros(heads, width, width) if initial_state is None else initial_state[document]
        for q_t, k_t, v_t, g_t, beta_t in islice(tokens, length):
            state = g_t.exp()[:, :, None] * state
            error = v_t[:, None] - k_t[:, None] @ state
            state = state + (beta_t[:, None] * k_t)[:, :, None] * error
            outputs.append((q_t[:, None] @ state).squeeze(1))
        final_states.append(state)
    return torch.stack(outputs), torch.stack(final_states)
