import pytest
import torch

from k3lab.ops.attention import attention_in_spans, continued_attention, spans
from k3lab.ops.dispatch import use_kernels
from k3lab.ops.documents import Documents
from tests.ops.compile_for import CARDS, compile_for
from tests.ops.helpers import DEVICE, DTYPE, relative_error

TOLERANCE = 1e-2 if torch.bfloat16 == DTYPE else 1e-5


def error(pasts, news, span, heads=2, content=24, shared=8, value=20, latent=16):
    """Against one attention over everything, in float64."""
    q = (2 * torch.randn(sum(news), heads, content + shared)).to(DEVICE, DTYPE)
    rows = [torch.randn(past + new, latent + shared).to(DEVICE, DTYPE) for past, new in zip(pasts, news, strict=True)]
    up = (torch.randn(latent, heads * (content + value)) / latent**0.5).to(DEVICE, DTYPE)

    def expand(latents):
        return (latents @ up).unflatten(1, (heads, -1))

    by_document = [
        iter([own[past:], *own[:past].split(span)][: None if past else 1])
        for own, past in zip(rows, pasts, strict=True)
    ]
    out = attention_in_spans(q, by_document, expand, latent)
    latents, keys = torch.cat(rows).split([latent, shared], 1)
    layouts = (Documents.from_lengths(lengths) for lengths in (news, list(map(len, rows))))
    expected = continued_attention(*(x.cpu().double() for x in (q, expand(latents), keys)), *layouts)
    return relative_error(out.cpu(), expected)


@pytest.mark.parametrize("path", ["fused", "plain", "triton"])
def test_spans_add_up_to_attention_over_everything(monkeypatch, path):
    if path == "triton":
        pytest.importorskip("triton")
    if path == "plain":
        monkeypatch.setattr(spans, "_fused", spans._plain)
        monkeypatch.setattr(spans, "LOGITS_AT_ONCE", 1000)
    with use_kernels("triton" if path == "triton" else "torch"):
        assert error(pasts=[70, 0, 33], news=[37, 3, 1], span=40) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(8, 128, 64, 128, 256), (4, 64, 32, 64, 64), (2, 32, 16, 32, 32)])
def test_the_kernel_at_the_built_in_sizes(widths):
    with use_kernels("triton"):
        assert error([5000, 0, 9001], [700, 130, 5], 4096, *widths) < TOLERANCE


def attend_as_small():
    kv, rows = (torch.empty(*shape, device="meta", dtype=torch.bfloat16) for shape in ((4096, 8, 256), (4096, 320)))
    for queries, keys, causal in ((4096, 4096, True), (1, 1, True), (7, 4001, False)):
        spans.attend_to_span(kv.new_empty(queries, 8, 192), kv[:keys], rows[:keys, 256:], causal)


@pytest.mark.slow
def test_the_kernel_fits_and_no_length_compiles_another():
    pytest.importorskip("triton")
    (kernel,) = compile_for("sm_90", attend_as_small)
    assert kernel.shared_memory <= CARDS["sm_90"].shared_memory and not kernel.spilled_bytes
