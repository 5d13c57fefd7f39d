import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from k3lab.ops.attn_res import depth_stream
from k3lab.ops.dispatch import KernelError, use_kernels
from tests.ops.compile_for import assert_fits
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64, outputs_and_gradients, relative_error

EPS = 1e-5
TOLERANCE = 2e-2 if torch.bfloat16 == DTYPE else 2e-5


def make_inputs(tokens, width, block_sizes, dtype=DTYPE, device=DEVICE, score_spread=1.0):
    sites = sum(block_sizes) + 1
    return {
        # Small enough for eps to matter.
        "embedding": 0.02 * torch.randn(tokens, width, device=device, dtype=dtype),
        "queries": torch.randn(sites, width, device=device) * score_spread * width**-0.5,
        "gains": 1 + 0.3 * torch.randn(sites, width, device=device),
        "offsets": torch.randn(sites - 1, tokens, width, device=device, dtype=dtype),
    }


def sublayer(x, offset):
    return 0.5 * x.roll(1, -1) + offset


def run(kernels, block_sizes, embedding, queries, gains, offsets, sublayer=sublayer, mixtures_at=()):
    with use_kernels(kernels):
        stream = depth_stream(embedding, queries, gains, block_sizes, EPS)
    mixtures = []
    for site, offset in enumerate(offsets):
        if site in mixtures_at:
            mixtures.append(stream.mixture())
        stream.write(sublayer(stream.read(), offset))
    return *mixtures, stream.mixture(), stream.read()


def by_the_paper(block_sizes, embedding, queries, gains, offsets):
    def rms(x):
        return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()

    def mix(site):
        ends = torch.tensor(block_sizes).cumsum(0).tolist()
        groups = [outputs[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        sources = torch.stack([embedding, *(sum(group) for group in groups if group)])
        return torch.einsum("sn,snd->nd", (rms(sources) @ queries[site]).softmax(0), sources)

    outputs = []
    for site, offset in enumerate(offsets):
        outputs.append(sublayer(gains[site] * rms(mix(site)), offset))
    return mix(-1), gains[-1] * rms(mix(-1))


def assert_kernels_match(block_sizes, inputs, tolerance=TOLERANCE, **options):
    fused, plain = (partial(run, kernels, block_sizes, **options) for kernels in ("triton", "torch"))
    assert_matches_float64(fused, plain, inputs, tolerance)


@pytest.mark.parametrize("block_sizes", [[1, 1, 1], [4], [2, 3, 1]], ids=str)
def test_reference_follows_the_paper(block_sizes):
    inputs = make_inputs(5, 12, block_sizes, torch.float64)
    inputs = {name: tensor.double() for name, tensor in inputs.items()}
    assert_matches_float64(partial(run, "torch", block_sizes), partial(by_the_paper, block_sizes), inputs, 1e-12)


def test_reference_stays_in_float32_under_autocast():
    inputs = make_inputs(9, 32, [2, 2], torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        _, actual = run("torch", [2, 2], **inputs)
    assert torch.equal(actual, run("torch", [2, 2], **inputs)[1])


@pytest.mark.parametrize(
    ("tokens", "width", "block_sizes"),
    [
        (11, 48, [4, 4]),
        (1, 64, [2, 1]),
        (5, 100, [1, 1, 1]),
        (3, 40, [10, 3]),
        (67, 16, [1]),
        (3, 1168, [2]),
        (2, 7168, [3]),
        pytest.param(3, 32, [1] * 35, marks=pytest.mark.slow, id="36 sources"),
        pytest.param(4099, 1024, [4] * 8, marks=pytest.mark.gpu, id="small"),
        pytest.param(1001, 7168, [6, 5], marks=pytest.mark.gpu, id="wide"),
    ],
    ids=str,
)
def test_kernels_match_float64(tokens, width, block_sizes):
    assert_kernels_match(block_sizes, make_inputs(tokens, width, block_sizes))


def test_float32_keeps_its_precision():
    assert_kernels_match([3, 2], make_inputs(5, 48, [3, 2], torch.float32), tolerance=2e-5)


def test_scores_far_apart_stay_finite():
    inputs = make_inputs(6, 48, [2, 2], torch.float32, score_spread=100.0)
    assert relative_error(run("triton", [2, 2], **inputs)[1], run("torch", [2, 2], **inputs)[1]) < 1e-3


def test_zero_gains_and_queries_get_their_gradients():
    inputs = make_inputs(5, 48, [2, 2], score_spread=0.0)
    inputs["gains"][:, ::3] = 0
    inputs["gains"][2] = 0
    assert_kernels_match([2, 2], inputs)


def test_mixtures_are_differentiable_at_any_site():
    assert_kernels_match([3, 2], make_inputs(5, 48, [3, 2]), mixtures_at=(0, 2, 3, 4))


def test_sublayers_can_be_checkpointed():
    checkpointed = partial(checkpoint, lambda x, offset: x.tanh() + offset, use_reentrant=False)
    assert_kernels_match([2, 2], make_inputs(5, 48, [2, 2]), sublayer=checkpointed)


def test_backward_can_start_from_any_site_and_run_twice():
    inputs = make_inputs(5, 48, [2, 3])
    embedding, queries = inputs["embedding"].requires_grad_(), inputs["queries"].requires_grad_()

    def gradients(kernels):
        with use_kernels(kernels):
            stream = depth_stream(embedding, queries, inputs["gains"], [2, 3], EPS)
        losses = []
        for offset in inputs["offsets"]:
            stream.write(sublayer(stream.read(), offset))
            losses.append((stream.read() * offset.flip(0)).sum())
        return [torch.autograd.grad(losses[site], [embedding, queries], retain_graph=True) for site in (4, 2, 4)]

    for actual, expected in zip(gradients("triton"), gradients("torch"), strict=True):
        assert max(map(relative_error, actual, expected)) < 2 * TOLERANCE


def test_only_a_late_sublayer_trains():
    inputs = make_inputs(5, 48, [2, 2])
    trained = inputs["offsets"][2].clone().requires_grad_()
    inputs["offsets"] = [*inputs["offsets"][:2], trained, inputs["offsets"][3]]
    actual, expected = (
        torch.autograd.grad(run(kernels, [2, 2], **inputs)[1][:, 0].sum(), trained)[0]
        for kernels in ("triton", "torch")
    )
    assert relative_error(actual, expected) < TOLERANCE


def test_backward_frees_what_forward_kept():
    inputs = make_inputs(5, 48, [2, 2])
    inputs["embedding"].requires_grad_()
    with use_kernels("triton"):
        stream = depth_stream(inputs["embedding"], inputs["queries"], inputs["gains"], [2, 2], EPS)
    for offset in inputs["offsets"]:
        stream.write(sublayer(stream.read(), offset))
    blocks, out = weakref.ref(stream.blocks[1].untyped_storage()), stream.read()
    del stream
    out.sum().backward()
    gc.collect()  # The interpreter leaves cycles behind.
    assert blocks() is None
    assert not out.grad_fn.ledger.mixture_grads


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_weights_leave_out_an_absent_partial_sum(kernels):
    inputs = make_inputs(3, 32, [2, 1], score_spread=0.0)
    with use_kernels(kernels), torch.inference_mode():
        stream = depth_stream(inputs["embedding"], inputs["queries"], inputs["gains"], [2, 1], EPS)
        for offset, sources in zip(inputs["offsets"], [2, 2, 3], strict=True):
            stream.write(offset)
            torch.testing.assert_close(stream.weights(), torch.full((3, sources), 1 / sources, device=DEVICE))


def test_misuse_is_refused():
    embedding, rows = torch.randn(3, 8), torch.randn(2, 8)
    with pytest.raises(ValueError, match=r"\[3, width\] queries"):
        depth_stream(embedding, rows, rows, [2], EPS)
    with pytest.raises(ValueError, match="every block needs a sublayer"):
        depth_stream(embedding, rows, rows, [1, 0], EPS)
    stream = depth_stream(embedding, rows, rows, [1], EPS)
    with pytest.raises(ValueError, match=r"sublayer 0 returned shape \[3, 7\]"):
        stream.write(embedding[:, :7])
    stream.write(embedding)
    with pytest.raises(ValueError, match="have written to this stream already"):
        stream.write(embedding)
    with pytest.raises(KernelError, match="width 8200"):
        run("triton", [1], **make_inputs(1, 8200, [1]))


@pytest.mark.gpu
def test_sources_past_two_billion_elements():
    tokens, width = 2**31 // 1024 + 77, 1024
    inputs = make_inputs(tokens, width, [2])
    tail = {name: tensor[..., -50:, :] if tensor.shape[-2] == tokens else tensor for name, tensor in inputs.items()}

    def last_rows(inputs):
        embedding = inputs["embedding"].detach().requires_grad_()
        _, out = run("triton", [2], **inputs | {"embedding": embedding})
        return out[-50:].clone(), torch.autograd.grad(out[-50:, 0].sum(), embedding)[0][-50:].clone()

    assert max(map(relative_error, last_rows(inputs), last_rows(tail))) < 1e-3


@pytest.mark.gpu
def test_new_lengths_and_depths_compile_nothing(monkeypatch):
    from triton import knobs

    def step(tokens, block_sizes):
        outputs_and_gradients(partial(run, "triton", block_sizes), make_inputs(tokens, 48, block_sizes))

    step(11, [7, 2])
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **launch: compiled.append(launch["repr"]))
    for tokens, block_sizes in [(1, [4] * 4), (64, [2] * 20), (333, [9, 3, 5])]:
        step(tokens, block_sizes)
    assert compiled == []


def launch_every_kernel(widths=(1024, 2048, 7168), dtypes=(torch.bfloat16, torch.float32)):
    for width in widths:
        for dtype in dtypes:
            inputs = make_inputs(100, width, [3, 1], dtype, "cpu")
            inputs["embedding"].requires_grad_()
            run("triton", [3, 1], **inputs)[1].sum().backward()


@pytest.mark.slow
def test_kernels_fit_the_smallest_card():
    assert_fits("sm_89", launch_every_kernel)
