"""The gradients of q, k and both gates, given each chunk's S, dS, U and dV. One program per chunk and head.

In the notation of `prepare` and `scan`, a loop over blocks of value channels sums

    dQ = dO Sᵀ      dK = -dV Sᵀ      dE = U dSᵀ      dd = Σ S ⊙ dS      dP = dO Uᵀ      d(k·k scores) = -dV Uᵀ

and the rest takes these back through the decay factors of `tiles`, the normalisation and the gates. Tensors with a
channel axis are held as [channel, token], so that they stay in registers while the 64 × 64 matrices that multiply them
wait in shared memory. q and k stay unnormalised throughout: their scales go into those matrices.
"""

import triton
import triton.language as tl

from k3lab.ops.kda.tiles import (
    ACROSS_HALVES,
    ACROSS_TILES,
    CHUNK,
    FROM_START,
    TO_END,
    WITHIN_TILE,
    at_level,
    load_chunk,
    load_stretch,
    only,
    same_document,
)
from k3lab.ops.sigmoid import LOG2_E, sigmoid


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in b's dtype. Left to itself, the compiler gives each bfloat16 a whole register, and spills."""
    if b.dtype == tl.bfloat16:
        operands = [a.to(b.dtype), b, c]
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, b.dtype, True, 2)
    else:
        result = a * b + c
    return result


@triton.jit
def _mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _fma(a, b, tl.zeros_like(b))


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + other_a, b + other_b


@triton.jit
def _by_level(scores: tl.tensor, dtype: tl.constexpr) -> list[tl.tensor]:
    below_diagonal = tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :]
    return [only(below_diagonal & at_level(level), scores).to(dtype) for level in (0, 1, 2)]


@triton.jit
def _load_stretches(stretches: tl.tensor, kind: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The matrix that makes exponents from g, and the one that takes their gradients back."""
    stretch = load_stretch(stretches, kind)
    return tl.trans(stretch), stretch.to(dtype)


@triton.jit(do_not_specialize=["heads"])
def gradients_kernel(
    q: tl.tensor,
    k: tl.tensor,
    decay_logits: tl.tensor,
    beta_logits: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    chunks: tl.tensor,
    positions: tl.tensor,
    stretches: tl.tensor,
    carried: tl.tensor,
    scales: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    updates: tl.tensor,
    d_out: tl.tensor,
    d_v: tl.tensor,
    d_queries: tl.tensor,
    d_keys: tl.tensor,
    d_decay_logits: tl.tensor,
    d_beta_logits: tl.tensor,
    d_parameters: tl.tensor,
    q_stride: int,
    k_stride: int,
    decay_stride: int,
    lower_bound: float,
    heads: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`d_parameters` [chunks, heads, 2, width] takes each channel's share of the gradients of A_log and dt_bias."""
    dtype: tl.constexpr = q.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    head = tl.program_id(0) % heads
    start, length, readers, first_writer = load_chunk(chunks, tl.program_id(0) // heads)
    token, channel = tl.arange(0, CHUNK), tl.arange(0, WIDTH)
    i, j = token[:, None], token[None, :]
    first_row = (start * heads + head) * WIDTH

    valid = j < length
    queries = tl.load(q + start * q_stride + head * WIDTH + (j * q_stride + channel[:, None]), valid, 0.0)
    keys = tl.load(k + start * k_stride + head * WIDTH + (j * k_stride + channel[:, None]), valid, 0.0)
    decay_logits += start * decay_stride + head * WIDTH + (j * decay_stride + channel[:, None])
    bias = tl.load(dt_bias + head * WIDTH + channel).to(tl.float32)[:, None]
    rate = tl.exp(tl.load(A_log + head).to(tl.float32))
    z = tl.load(decay_logits, valid, 0.0).to(tl.float32) + bias
    g = only(valid, sigmoid(rate * z) * (lower_bound * LOG2_E)).to(stretches.dtype.element_ty)

    d_q = tl.zeros([WIDTH, CHUNK], tl.float32)
    d_k = tl.zeros([WIDTH, CHUNK], tl.float32)
    d_k_to_end = tl.zeros([WIDTH, CHUNK], tl.float32)
    d_carried = tl.zeros([WIDTH, BLOCK], tl.float32)
    d_qk = tl.zeros([CHUNK, CHUNK], tl.float32)
    d_kk = tl.zeros([CHUNK, CHUNK], tl.float32)
    for first in tl.range(0, WIDTH, BLOCK, num_stages=STAGES):
        value = first + tl.arange(0, BLOCK)
        in_state = value[None, :] * WIDTH + channel[:, None]
        in_chunk = i * heads * WIDTH + value[None, :]
        state = tl.load(states + program * (WIDTH * WIDTH) + in_state)
        d_state = tl.load(d_states + program * (WIDTH * WIDTH) + in_state)
        update = tl.load(updates + program * (WIDTH * CHUNK) + (value[:, None] * CHUNK + j))
        d_read = tl.load(d_out + first_row + in_chunk, i < length, 0.0)
        d_error = tl.load(d_v + first_row + in_chunk, i < length, 0.0)
        d_carried += state.to(tl.float32) * d_state.to(tl.float32)
        d_q = tl.dot(state, tl.trans(d_read), d_q)
        d_k = tl.dot(state, tl.trans(d_error), d_k)
        d_k_to_end = tl.dot(d_state, update, d_k_to_end)
        d_qk = tl.dot(d_read, update, d_qk)
        d_kk = tl.dot(d_error, update, d_kk)
    d_total_decay = tl.sum(d_carried, 1) * tl.load(carried + program * WIDTH + channel)

    d_q, d_k, d_k_to_end = d_q.to(dtype), d_k.to(dtype), d_k_to_end.to(dtype)

    # U and dV each hold a factor β, so dβ = dV·U / β², and the sigmoid's slope leaves (1 - β) / β = exp(-logit).
    in_beta = (start + token) * heads + head
    odds_against = tl.exp(tl.minimum(-tl.load(beta_logits + in_beta, token < length, 0.0).to(tl.float32), 80.0))
    tl.store(d_beta_logits + in_beta, tl.sum(only(i == j, d_kk), 1) * odds_against, token < length)

    q_scales, k_scales = scales + program * (2 * CHUNK) + token, scales + program * (2 * CHUNK) + CHUNK + token
    q_scale, k_scale = tl.load(q_scales), tl.load(k_scales)
    together = same_document(positions, start, length)
    d_qk = only(together, d_qk * q_scale[:, None] * k_scale[None, :])
    d_kk = only(together, d_kk * -k_scale[:, None] * k_scale[None, :])
    # Split up now, these wait in shared memory rather than in registers.
    d_qk_levels, d_kk_levels = _by_level(d_qk, dtype), _by_level(d_kk, dtype)
    # A token's score with itself has no decay. Kept apart, it cannot drown the others' share in g's gradient.
    d_own_scores = only(i == j, d_qk).to(dtype)
    within_tile = only(together, load_stretch(stretches, WITHIN_TILE))

    stretch, d_stretch = _load_stretches(stretches, TO_END, dtype)
    factor = tl.exp2(tl.dot(g, stretch))
    d_k_to_end = _mul(factor * tl.load(k_scales, token >= first_writer, 0.0)[None, :], d_k_to_end)
    d_g = tl.dot(_mul(d_k_to_end, keys), d_stretch, tl.broadcast_to(d_total_decay[:, None], WIDTH, CHUNK))
    stretch, d_stretch = _load_stretches(stretches, FROM_START, dtype)
    factor = tl.exp2(tl.dot(g, stretch))
    d_q = _mul(factor * tl.load(q_scales, token < readers, 0.0)[None, :], d_q)
    factor *= -tl.load(k_scales, token < readers, 0.0)[None, :]
    d_g = tl.dot(_fma(d_q, queries, _mul(_mul(factor, d_k), keys)), d_stretch, d_g)
    d_k = _fma(factor, d_k, d_k_to_end)

    for level in tl.static_range(ACROSS_TILES, ACROSS_HALVES + 1):
        stretch, d_stretch = _load_stretches(stretches, level, dtype)
        factor = tl.exp2(tl.dot(g, stretch)).to(dtype)
        d_qk_here, d_kk_here = d_qk_levels[level], d_kk_levels[level]
        scaled_queries, scaled_keys = _mul(queries, factor), _mul(keys, factor)
        d_scaled = tl.dot(scaled_keys, d_kk_here, tl.dot(scaled_queries, d_qk_here))
        d_scaled = tl.dot(scaled_keys, tl.trans(d_kk_here), d_scaled)
        d_k, d_exponent = _fma(d_scaled, factor, d_k), _mul(d_scaled, scaled_keys)
        d_scaled = tl.dot(scaled_keys, tl.trans(d_qk_here))
        d_q, d_exponent = _fma(d_scaled, factor, d_q), _fma(d_scaled, scaled_queries, d_exponent)
        d_g = tl.dot(d_exponent, d_stretch, d_g)

    d_qk, d_kk = d_qk_levels[WITHIN_TILE], d_kk_levels[WITHIN_TILE]
    exponent = tl.dot(g, tl.trans(within_tile))
    row_factor, column_factor = tl.exp2(exponent).to(dtype), tl.exp2(-exponent).to(dtype)
    scaled_queries, scaled_keys, columns = _mul(queries, row_factor), _mul(keys, row_factor), _mul(keys, column_factor)
    d_scaled = tl.dot(scaled_keys, d_kk, tl.dot(scaled_queries, d_qk))
    d_exponent = _mul(-d_scaled, columns)
    d_k = _fma(tl.dot(scaled_queries, d_own_scores, d_scaled), column_factor, d_k)
    d_scaled = tl.dot(columns, tl.trans(d_qk))
    d_exponent = _fma(d_scaled, scaled_queries, d_exponent)
    d_q = _fma(tl.dot(columns, d_own_scores, d_scaled), row_factor, d_q)
    d_scaled = tl.dot(columns, tl.trans(d_kk))
    d_k, d_exponent = _fma(d_scaled, row_factor, d_k), _fma(d_scaled, scaled_keys, d_exponent)
    d_g = tl.dot(d_exponent, within_tile.to(dtype), d_g)

    # Normalising a vector removes the part of its gradient that lies along it.
    in_chunk = j * heads * WIDTH + channel[:, None]
    along_q, along_k = tl.reduce((_mul(d_q, queries).to(tl.float32), _mul(d_k, keys).to(tl.float32)), 0, _add_pairs)
    q_scale, k_scale = (
        tl.load(q_scales, eviction_policy="evict_first"),
        tl.load(k_scales, eviction_policy="evict_first"),
    )
    d_q = _fma((along_q * q_scale * q_scale * -WIDTH)[None, :], queries, d_q)
    tl.store(d_queries + first_row + in_chunk, d_q, valid)
    tl.store(d_keys + first_row + in_chunk, _fma((along_k * k_scale * -k_scale)[None, :], keys, d_k), valid)

    z = tl.load(decay_logits, valid, 0.0, eviction_policy="evict_first").to(tl.float32) + bias
    gate = sigmoid(rate * z)
    d_z = _mul(d_g, only(valid, gate * (1 - gate) * (lower_bound * rate)).to(dtype))
    tl.store(d_decay_logits + first_row + in_chunk, d_z, valid)
    tl.store(d_parameters + program * (2 * WIDTH) + channel, tl.sum(d_z * z, 1))
    tl.store(d_parameters + program * (2 * WIDTH) + WIDTH + channel, tl.sum(d_z.to(tl.float32), 1))
