from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from k3lab.ops.attention import causal_attention, reference, sigmoid_gate
from k3lab.ops.dispatch import KernelError, use_kernels
from k3lab.ops.documents import Documents
from k3lab.ops.projections import project_jointly, project_up
from tests.ops.compile_for import assert_fits
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64, outputs_and_gradients, relative_error

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# The tiles of 16-bit inputs are larger than those of float32, and the interpreter is right in float16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def make_inputs(lengths, heads=2, widths=(32, 16, 32), dtype=DTYPE, device=DEVICE):
    """Laid out as in the model: k and v are halves of one projection, and the shared key ends another."""
    content, shared, value = widths
    randn = partial(torch.randn, sum(lengths), dtype=dtype, device=device)
    return {"q": 2 * randn(heads, content + shared), "kv": randn(heads, content + value), "latent": randn(16 + shared)}


def unpack(q, kv, latent):
    content = q.shape[2] - (latent.shape[1] - 16)
    return q, kv[..., :content], latent[:, 16:], kv[..., content:]


def attend(kernels, lengths, q, kv, latent, max_logits=True, token_mask=None):
    documents = Documents.from_lengths(lengths, q.device)
    with use_kernels(kernels):
        return causal_attention(q, kv, latent[:, 16:], documents, max_logits=max_logits, token_mask=token_mask)


def one_document_at_a_time(lengths, max_logits=True, token_mask=None, **inputs):
    outputs, maxima = [], []
    for q, k, shared_key, v in zip(*(x.split(lengths) for x in unpack(**inputs)), strict=True):
        content, shared = q.split([k.shape[2], shared_key.shape[1]], -1)
        logits = torch.einsum("ihc,jhc->ihj", content, k) + torch.einsum("ihc,jc->ihj", shared, shared_key)
        visible = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril()[:, None]
        logits = (logits / q.shape[2] ** 0.5).where(visible, -torch.inf)
        outputs.append(torch.einsum("ihj,jhc->ihc", logits.softmax(-1), v))
        maxima.append(logits.detach().amax(-1))
    maxima = torch.cat(maxima)
    return torch.cat(outputs), (maxima if token_mask is None else maxima[token_mask]).amax(0) if max_logits else None


def assert_is_attention(kernels, lengths, inputs, **options):
    actual, expected = partial(attend, kernels, lengths, **options), partial(one_document_at_a_time, lengths, **options)
    assert_matches_float64(actual, expected, inputs, TOLERANCES[inputs["q"].dtype])


@pytest.mark.parametrize("widths", [(32, 16, 32), (6, 2, 20), (8, 0, 8)], ids=str)
@pytest.mark.parametrize("lengths", [[3], [20, 20, 20], [5, 70, 1, 33, 130, 17, 64]], ids=str)
def test_reference_equals_each_document_alone(lengths, widths, monkeypatch):
    monkeypatch.setattr(reference, "LOGITS_AT_ONCE", 5000)
    assert_is_attention("torch", lengths, make_inputs(lengths, 2, widths, torch.float64))


def test_reference_memory_follows_the_tokens_not_their_square():
    inputs = {name: x.requires_grad_() for name, x in make_inputs([2000, 9], 1, device="cpu").items()}
    sizes = []
    with saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        attend("torch", [2000, 9], **inputs)
    assert max(sizes) <= inputs["q"].numel()


@pytest.mark.parametrize(
    ("lengths", "heads", "widths", "dtype"),
    [
        ([2], 1, (32, 16, 32), torch.float32),
        ([5, 1, 70, 1, 18], 2, (16, 8, 16), torch.float32),
        ([32, 32], 1, (10, 3, 21), torch.float32),
        ([33, 390, 1, 30], 1, (32, 16, 32), HALF),
        ([128, 130], 1, (64, 32, 64), HALF),
        ([7, 290], 1, (128, 64, 128), HALF),
        pytest.param([30] * 50 + [2999, 1, 517, 1024], 8, (128, 64, 128), HALF, marks=pytest.mark.gpu, id="small"),
        pytest.param([1500, 3, 777], 4, (64, 32, 64), HALF, marks=pytest.mark.gpu, id="tiny"),
        pytest.param([300, 41], 2, (128, 64, 128), torch.float32, marks=pytest.mark.gpu, id="float32"),
    ],
    ids=str,
)
def test_kernels_equal_each_document_alone(lengths, heads, widths, dtype):
    assert_is_attention("triton", lengths, make_inputs(lengths, heads, widths, dtype))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_masked_queries_do_not_count_towards_the_largest_logit(kernels):
    inputs, token_mask = make_inputs([9, 12]), torch.arange(21, device=DEVICE) % 3 > 0
    inputs["q"][~token_mask] *= 4
    assert_is_attention(kernels, [9, 12], inputs, token_mask=token_mask)
    assert attend(kernels, [9, 12], token_mask=token_mask & False, **inputs)[1].tolist() == [-torch.inf] * 2
    assert attend(kernels, [9, 12], max_logits=False, **inputs)[1] is None


def test_huge_logits_in_other_documents_do_not_leak():
    inputs = make_inputs([20, 21], dtype=torch.float32)
    inputs["kv"][:20] *= 1e4
    q = inputs.pop("q").requires_grad_()
    packed = attend("triton", [20, 21], q=q, **inputs)[0][20:]
    alone = attend("triton", [21], q=q[20:], **{name: x[20:] for name, x in inputs.items()})[0]
    assert relative_error(packed, alone) < 1e-5
    assert relative_error(*(torch.autograd.grad(out.square().sum(), q)[0] for out in (packed, alone))) < 1e-5


def test_kernels_can_be_checkpointed():
    def checkpointed(**inputs):
        return checkpoint(attend, "triton", [9, 12], use_reentrant=False, **inputs)

    assert_matches_float64(checkpointed, partial(attend, "torch", [9, 12]), make_inputs([9, 12]), TOLERANCES[DTYPE])


def test_projections_and_the_gated_output_are_recomputed_not_kept():
    randn = partial(torch.randn, device=DEVICE, dtype=DTYPE)
    q_proj, kv_proj, o_proj = (
        nn.Linear(*shape, bias=False, device=DEVICE, dtype=DTYPE) for shape in [(16, 96), (16, 128), (64, 8)]
    )
    latent, gate, documents = randn(21, 16).requires_grad_(), randn(21, 64), Documents.from_lengths([9, 12], DEVICE)

    def gradients_and_kept_widths(kernels):
        kept = []
        with use_kernels(kernels), saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            q, kv = (project_up(latent, layer).unflatten(1, (2, -1)) for layer in (q_proj, kv_proj))
            out, _ = causal_attention(q, kv, latent, documents)
            (out,) = project_jointly(sigmoid_gate(out.flatten(1), gate), o_proj)
        widths = {x.data_ptr(): x[0].numel() for x in kept if x.shape[:1] == (21,)}
        leaves = [latent, q_proj.weight, kv_proj.weight, o_proj.weight]
        return torch.autograd.grad(out.square().sum(), leaves), sorted(widths.values())

    (actual, widths), (expected, _) = map(gradients_and_kept_widths, ("triton", "torch"))
    assert widths == [16, 64, 64]  # the latent, the attention's output and the gate
    assert max(map(relative_error, actual, expected)) < 3 * TOLERANCES[DTYPE]


def test_refilled_documents_equal_fresh_ones():
    inputs = make_inputs([70], 1)
    documents = Documents(torch.tensor([0, 70]), torch.device(DEVICE), fixed_shapes=True)

    def refillable(q, kv, latent):
        with use_kernels("triton"):
            return causal_attention(q, kv, latent[:, 16:], documents, max_logits=True)

    outputs_and_gradients(refillable, inputs)
    documents.refill(torch.tensor([0, 3, 40, 70]))
    assert_matches_float64(refillable, partial(one_document_at_a_time, [3, 37, 30]), inputs, TOLERANCES[DTYPE])


def test_misfits_are_refused():
    with pytest.raises(ValueError, match="do not fit each other and 6 tokens"):
        attend("torch", [6], **make_inputs([5]))
    with pytest.raises(KernelError, match=r"got \(256, 16, 32\)"):
        attend("triton", [5], **make_inputs([5], widths=(256, 16, 32)))
    with pytest.raises(ValueError, match="does not fit"):
        sigmoid_gate(torch.ones(2, 4), torch.ones(2, 1))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_sigmoid_gate_matches_float64(kernels):
    inputs = {name: 5 * torch.randn(37, 101, device=DEVICE, dtype=DTYPE) for name in ("x", "logits")}
    with use_kernels(kernels):
        assert_matches_float64(
            lambda x, logits: sigmoid_gate(x[:, 1:], logits[:, 1:]),
            lambda x, logits: x[:, 1:] / (1 + (-logits[:, 1:]).exp()),
            inputs,
            2 * TOLERANCES[DTYPE],
        )


@pytest.mark.gpu
def test_queries_past_two_billion_elements():
    lengths = [100] * 14_000 + [333]
    inputs = make_inputs(lengths, 8, (128, 64, 128))

    def last_document(lengths, inputs):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out, _ = attend("triton", lengths, **leaves)
        return [x[-333:].clone() for x in (out, *torch.autograd.grad(out, list(leaves.values()), out))]

    alone = last_document([333], {name: x[-333:] for name, x in inputs.items()})
    assert max(map(relative_error, last_document(lengths, inputs), alone)) < TOLERANCES[DTYPE]


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    from triton import knobs

    def step(lengths):
        outputs_and_gradients(partial(attend, "triton", lengths), make_inputs(lengths))

    step([70, 33])
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **launch: compiled.append(launch["repr"]))
    for lengths in ([1], [64, 64], [500, 3, 18]):
        step(lengths)
    assert compiled == []


def launch_every_kernel():
    for dtype in (torch.bfloat16, torch.float32):
        inputs = make_inputs([200], 2, (128, 64, 128), dtype, "cpu")
        inputs["q"].requires_grad_()
        out, _ = attend("triton", [200], **inputs)
        out.backward(out)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_kernels_fit_the_card(target):
    assert_fits(target, launch_every_kernel)
