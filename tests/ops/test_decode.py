from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from k3lab.ops import decode
from k3lab.ops.decode import ExpertWeights, KDAWeights, reference
from k3lab.ops.dispatch import KernelError, use_kernels
from tests.ops.helpers import DEVICE, DTYPE, relative_error

pytest.importorskip("triton")

TOLERANCE = 1e-2 if torch.bfloat16 == DTYPE else 1e-5


def randn(*shape, scale=1.0, dtype=DTYPE):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


def exact(value):
    if isinstance(value, KDAWeights | ExpertWeights):
        return type(value)(*map(exact, value))
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def kda_layer(rows, heads, width, taps, lower_bound):
    channels, precise = heads * width, partial(randn, dtype=torch.float32)
    weights = KDAWeights(
        precise(taps, 3 * channels), precise(heads), precise(channels) - 4, precise(width), lower_bound, 1e-5
    )
    return weights, (randn(rows + 2, taps - 1, 3 * channels), precise(rows + 2, heads, width, width))


def check_kda(rows, heads, width, taps, lower_bound):
    channels, (weights, pools) = heads * width, kda_layer(rows, heads, width, taps, lower_bound)
    expected_pools, slots = [exact(pool) for pool in pools], torch.randperm(rows + 2, device=DEVICE)[:rows]
    for _ in range(2):
        projected = randn(rows, 5 * channels + 16, scale=2)
        with use_kernels("triton"):
            out = decode.kda_step(projected, weights, *pools, slots)
        expected = reference.kda_step(exact(projected), exact(weights), *expected_pools, slots)
        assert relative_error(out, expected) < TOLERANCE
        assert torch.equal(pools[0].double(), expected_pools[0])
        assert relative_error(pools[1], expected_pools[1]) < 1e-5


def check_kda_round(rows, tokens, heads, width, taps, lower_bound):
    """Against single steps in float64, up to each row's own count."""
    channels, (weights, pools) = heads * width, kda_layer(rows, heads, width, taps, lower_bound)
    slots, counts = torch.randperm(rows + 2, device=DEVICE)[:rows], torch.arange(rows, device=DEVICE) % tokens + 1
    projected, (stepped, kept) = randn(rows, tokens, 5 * channels + 16, scale=2), ([*map(exact, pools)] for _ in "ab")
    expected = []
    for token, inputs in enumerate(exact(projected).unbind(1)):
        expected.append(reference.kda_step(inputs, exact(weights), *stepped, slots))
        for pool, now in zip(kept, stepped, strict=True):
            pool[slots[counts > token]] = now[slots[counts > token]]
    with use_kernels("triton"):
        out = decode.kda_look_ahead(projected, weights, *pools, slots)
        decode.kda_replay(projected, weights, *pools, slots, counts)
    assert relative_error(out, torch.stack(expected, 1)) < TOLERANCE
    assert torch.equal(pools[0].double(), kept[0])
    assert relative_error(pools[1], kept[1]) < 1e-5


def check_attention(lengths, heads, latent, shared):
    rows, width = len(lengths), -(-max(lengths) // 32) + 1
    pages, table = randn(rows * width, 32, latent + shared), torch.randperm(rows * width, device=DEVICE).view(rows, -1)
    q_latent, q_shared = randn(heads, rows, latent).transpose(0, 1), randn(rows, heads, 16 + shared)[..., 16:]
    inputs = q_latent, q_shared, pages, table, torch.tensor(lengths, device=DEVICE) - 1, 2 * latent**-0.5
    expected = reference.paged_attention(*map(exact, inputs))
    for row, length in enumerate(lengths):  # What lies past a sequence's end must not be read.
        pages.flatten(0, 1)[(table[row, :, None] * 32 + torch.arange(32, device=DEVICE)).flatten()[length:]] = torch.nan
    with use_kernels("triton"):
        assert relative_error(decode.paged_attention(*inputs), expected) < TOLERANCE


def check_experts(rows, count, top_k, width, hidden, units, caps, normed):
    gate, up = randn(2, count, hidden, width, scale=2 * width**-0.5)
    gain = randn(width, dtype=torch.float32) if normed else None
    weights = ExpertWeights(gate, up, randn(count, width, hidden, scale=hidden**-0.5), gain, 1e-5, caps)
    x, shared = randn(rows, width + 2 * units).tensor_split([width], 1)
    experts = torch.rand(rows, count - 1, device=DEVICE).topk(top_k).indices + 1  # Nobody chooses expert 0.
    inputs = x, experts, torch.rand(rows, top_k, device=DEVICE), weights, shared
    with use_kernels("triton"):
        assert relative_error(decode.step_experts(*inputs), reference.step_experts(*map(exact, inputs))) < TOLERANCE


def check_depth(rows, width, count):
    query, gain = randn(width, scale=2 * width**-0.5, dtype=torch.float32), randn(width, dtype=torch.float32)
    sources = randn(count, rows, width) * torch.arange(1, count + 1, device=DEVICE)[:, None, None]
    expected_sources = exact(sources)
    sources[-1] = torch.nan
    for adds in (False, True):
        inputs = randn(rows, width), adds, query, gain, 1e-5
        with use_kernels("triton"):
            out = decode.depth_step(sources, *inputs)
        assert relative_error(out, reference.depth_step(expected_sources, *map(exact, inputs))) < TOLERANCE
        assert relative_error(sources, expected_sources) < TOLERANCE


def check_draw(rows, vocabulary):
    logits, banned = randn(rows, vocabulary, scale=3), torch.rand(vocabulary, device=DEVICE) < 0.2
    logits[:, 5:20] = -torch.inf
    table = torch.rand(rows, 4, device=DEVICE) + torch.tensor([0.5, 0, 0, 0], device=DEVICE)
    table[0, 0], table[1, 3] = 0, 0
    with use_kernels("triton"):
        tokens, log_probs = decode.draw(logits, banned, table[:, 0], table[:, 3])
    expected = reference.tempered(logits.double(), banned, table[:, 0]).log_softmax(-1)
    assert_close(log_probs.double(), expected[range(rows), tokens], atol=1e-4, rtol=0)
    assert tokens[0] == expected[0].argmax()
    mass = F.pad(expected.exp().cumsum(-1), (1, 0))
    below, above = mass[range(rows), tokens], mass[range(rows), tokens + 1]
    assert ((below - 1e-5 < table[:, 3]) & (table[:, 3] < above + 1e-5))[1:].all()


@pytest.mark.parametrize(
    "shape", [(3, 2, 32, 4, -5.0), (2, 1, 20, 2, None), (1, 3, 8, 1, -1.0), (1, 1, 128, 6, -5.0)], ids=str
)
def test_kda_step(shape):
    check_kda(*shape)


@pytest.mark.parametrize("shape", [(4, 4, 1, 20, 4, -5.0), (2, 2, 2, 8, 1, None)], ids=str)
def test_kda_round(shape):
    check_kda_round(*shape)


@pytest.mark.parametrize("shape", [([1, 32, 33, 70], 2, 32, 16), ([300], 17, 10, 4)], ids=str)
def test_paged_attention(shape):
    check_attention(*shape)


def test_paged_attention_with_several_pages_for_a_program(monkeypatch):
    monkeypatch.setattr("k3lab.ops.decode.attention.PROGRAMS_PER_MULTIPROCESSOR", 0)
    check_attention([97, 5], 2, 32, 16)


@pytest.mark.parametrize(
    "shape", [(5, 4, 2, 32, 32, 64, (4.0, 25.0), True), (67, 4, 3, 72, 70, 0, None, False)], ids=str
)
def test_step_experts(shape):
    check_experts(*shape)


def test_step_experts_sorts_many_tokens(monkeypatch):
    monkeypatch.setattr("k3lab.ops.decode.experts.MAX_ROWS", 4)
    check_experts(5, 3, 2, 16, 16, 520, (4.0, 25.0), True)


@pytest.mark.parametrize("shape", [(2, 24, 1), (3, 64, 3), (1, 40, 11)], ids=str)
def test_depth_step(shape):
    check_depth(*shape)


@pytest.mark.parametrize("shape", [(6, 61), (4, 9000)], ids=str)
def test_draw(shape):
    check_draw(*shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_diverged_model_still_draws_tokens_of_the_vocabulary(kernels):
    logits, table = randn(2, 40), torch.full((2, 4), 0.5, device=DEVICE)
    logits[0], logits[1, 3] = torch.nan, torch.inf
    with use_kernels(kernels):
        tokens, log_probs = decode.draw(logits, torch.zeros_like(logits[0]).bool(), table[:, 0], table[:, 3])
    assert all(0 <= token < 40 for token in tokens) and log_probs.isnan().all()


def test_shapes_that_the_kernels_cannot_hold_are_named():
    with pytest.raises(KernelError, match="wider than 128"):
        check_kda(1, 1, 130, 4, -5.0)
    with pytest.raises(KernelError, match="shared memory"):
        check_attention([1], 1, 1024, 64)
    with pytest.raises(KernelError, match="shared memory"):  # Only once it is padded: 103 KiB, and sm_89 has 99.
        check_attention([1], 1, 1152 // DTYPE.itemsize, 128 // DTYPE.itemsize)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check",
    [
        partial(check_kda, 64, 8, 128, 4, -5.0),
        partial(check_kda_round, 64, 8, 8, 128, 4, -5.0),
        partial(check_attention, list(range(1, 2048, 32)), 8, 256, 64),
        partial(check_experts, 64, 128, 8, 512, 384, 768, (4.0, 25.0), True),
        partial(check_depth, 64, 1024, 9),
        partial(check_draw, 64, 32768),
    ],
    ids=lambda check: check.func.__name__,
)
def test_at_the_shape_of_small(check):
    check()
