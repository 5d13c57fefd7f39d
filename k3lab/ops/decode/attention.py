"""Attention over paged latents in Triton. All heads share each page, so they are the rows of one matrix product.

A sequence's pages are split among as many programs as fill the card, and a second kernel joins their softmaxes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3lab.ops.card import card

HEADS_AT_ONCE = tl.constexpr(16)
MAX_SPLITS = tl.constexpr(128)
SPLITS_AT_ONCE = tl.constexpr(8)
PROGRAMS_PER_MULTIPROCESSOR = 2


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "table_stride"])
def attend_to_pages(
    q_latent: tl.tensor, q_shared: tl.tensor, pages: tl.tensor, table: tl.tensor, positions: tl.tensor,
    mixtures: tl.tensor, log_sums: tl.tensor, rows: tl.tensor, table_stride: tl.tensor, scale: tl.tensor,
    SHARED_ROW_STRIDE: tl.constexpr, SHARED_HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, LATENT: tl.constexpr, SHARED: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_LATENT: tl.constexpr, BLOCK_SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """`q_latent` is [heads, rows, latent]. Writes [rows, heads, splits] of mixtures and of log Σ exp(logit)."""
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head, token = tl.program_id(2) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE), tl.arange(0, PAGE)
    latent, shared = tl.arange(0, BLOCK_LATENT)[None, :], tl.arange(0, BLOCK_SHARED)[None, :]
    is_head, is_latent, is_shared = head[:, None] < HEADS, latent < LATENT, shared < SHARED
    by_latent = tl.load(q_latent + (head[:, None] * rows + row) * LATENT + latent, is_head & is_latent, 0.0)
    by_shared = tl.load(
        q_shared + row * SHARED_ROW_STRIDE + head[:, None] * SHARED_HEAD_STRIDE + shared, is_head & is_shared, 0.0
    )

    length = tl.load(positions + row).to(tl.int32) + 1
    count = tl.cdiv(length, PAGE)
    share = tl.cdiv(count, splits)
    largest = tl.full((HEADS_AT_ONCE,), -float("inf"), tl.float32)
    total = tl.zeros((HEADS_AT_ONCE,), tl.float32)
    mixture = tl.zeros((HEADS_AT_ONCE, BLOCK_LATENT), tl.float32)
    for index in range(split * share, tl.minimum((split + 1) * share, count)):
        page = pages + tl.load(table + row * table_stride + index) * (PAGE * (LATENT + SHARED))
        starts, seen = token[:, None] * (LATENT + SHARED), index * PAGE + token < length
        latents = tl.load(page + (starts + latent), seen[:, None] & is_latent, 0.0)
        keys = tl.load(page + (starts + LATENT + shared), seen[:, None] & is_shared, 0.0)
        logits = _dot(by_shared, keys.T, _dot(by_latent, latents.T, tl.zeros((HEADS_AT_ONCE, PAGE), tl.float32)))
        logits = tl.where(seen[None, :], logits * scale, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(logits, 1))
        weights, fading = tl.exp(logits - largest[:, None]), tl.exp(before - largest)
        total = total * fading + tl.sum(weights, 1)
        mixture = _dot(weights.to(latents.dtype), latents, mixture * fading[:, None])

    total = tl.maximum(total, 1.0)  # It is 0 only in a split that has no page.
    place = (row * HEADS + head) * splits + split
    tl.store(mixtures + place[:, None] * LATENT + latent, mixture / total[:, None], is_head & is_latent)
    tl.store(log_sums + place, largest + tl.log(total), head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    mixtures: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor,
    LATENT: tl.constexpr, BLOCK_LATENT: tl.constexpr,
) -> None:  # fmt: skip
    place, latent, every = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_LATENT), tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_sums + place * splits + every, every < splits, -float("inf"))
    largest = tl.max(logs)
    mixture = tl.zeros((SPLITS_AT_ONCE, BLOCK_LATENT), tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)[:, None]
        own = place * splits + split
        weight = tl.exp(tl.load(log_sums + own, split < splits, -float("inf")) - largest)
        mixture += weight * tl.load(
            mixtures + own * LATENT + latent[None, :], (split < splits) & (latent < LATENT), 0.0
        )
    tl.store(out + place * LATENT + latent, tl.sum(mixture, 0) / tl.sum(tl.exp(logs - largest)), latent < LATENT)


def paged_attention(
    q_latent: Tensor, q_shared: Tensor, pages: Tensor, table: Tensor, positions: Tensor, scale: float
) -> Tensor:
    (rows, heads, latent), shared, gpu = q_latent.shape, q_shared.shape[2], card(pages.device)
    head_blocks = triton.cdiv(heads, HEADS_AT_ONCE.value)
    wanted = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // (rows * head_blocks)
    splits = max(1, min(wanted, table.shape[1], MAX_SPLITS.value))
    mixtures = pages.new_empty(rows, heads, splits, latent, dtype=torch.float32)
    log_sums, out = mixtures.new_empty(rows, heads, splits), pages.new_empty(rows, heads, latent)
    block_latent, block_shared = (max(16, triton.next_power_of_2(width)) for width in (latent, shared))
    # Reading the page's number takes stages too: with five, three pages are under way.
    page_bytes = pages.shape[1] * (block_latent + block_shared) * pages.element_size()
    stages = 5 if 8 * page_bytes < gpu.shared_memory else 2
    attend_to_pages[(rows, splits, head_blocks)](
        q_latent.transpose(0, 1).contiguous(), q_shared, pages, table, positions, mixtures, log_sums,
        rows, table.stride(0), scale, *q_shared.stride()[:2], heads, latent, shared, pages.shape[1],
        block_latent, block_shared, num_stages=stages,
    )  # fmt: skip
    join_splits[(rows * heads,)](mixtures, log_sums, out, splits, latent, block_latent)
    return out
