from functools import partial

import pytest
import torch

from k3lab.ops.dispatch import use_kernels
from k3lab.ops.routing import count_routing, reference, route
from tests.ops.compile_for import CARDS, assert_fits
from tests.ops.helpers import DEVICE, DTYPE, errors_against_float64, relative_error

SIZES = [(37, 8, 2), (21, 5, 1), (19, 6, 6), (9, 128, 8), (5, 896, 16), (3, 1, 1)]


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    with use_kernels(request.param):
        yield


def make_router(tokens, num_experts, width=40):
    x = torch.randn(tokens, width, device=DEVICE, dtype=DTYPE)
    weight = torch.randn(num_experts, width, device=DEVICE, dtype=DTYPE) / width**0.5
    return x, weight, 0.3 * torch.randn(num_experts, device=DEVICE) - 0.6


def route_logits(logits, bias, top_k, renormalize=True):
    logits, bias = torch.as_tensor(logits, device=DEVICE), torch.as_tensor(bias, device=DEVICE)
    return route(logits, torch.eye(len(bias), device=DEVICE), bias, top_k, renormalize=renormalize, scale=2.0)


def test_bias_selects_but_does_not_weigh(kernels):
    logits = torch.tensor([[0.8, 0.6, 0.2, 0.4]]).logit()
    routing = route_logits(logits, [0.0, 0.0, 0.7, 0.0], top_k=2)
    assert routing.experts.tolist() == [[2, 0]]
    assert routing.weights[0].tolist() == pytest.approx([0.4, 1.6])
    assert routing.scores[0].tolist() == pytest.approx([0.8, 0.6, 0.2, 0.4])
    assert routing.cutoff.item() == pytest.approx(0.6)
    assert route_logits(logits, [0.0] * 4, top_k=1).weights.item() == pytest.approx(1.6)
    assert route_logits(logits, [0.0] * 4, top_k=2, renormalize=False).weights[0].tolist() == pytest.approx([1.6, 1.2])


@pytest.mark.parametrize(("tokens", "num_experts", "top_k"), SIZES)
@pytest.mark.parametrize("renormalize", [True, False])
def test_kernels_match_float64(tokens, num_experts, top_k, renormalize):
    x, weight, bias = make_router(tokens, num_experts)
    settings = {"bias": bias, "top_k": top_k, "scale": 2.5}
    with use_kernels("triton"):
        errors = errors_against_float64(
            partial(route, renormalize=renormalize, **settings),
            partial(reference.route, renormalize=renormalize and top_k > 1, **settings),
            {"x": x, "weight": weight},
        )
    assert errors.pop("output 0") == 0
    assert max(errors.pop("dx"), errors.pop("dweight")) < (6e-3 if torch.bfloat16 == DTYPE else 1e-5)
    assert max(errors.values()) < 1e-5, errors


def test_scores_stay_float32_under_autocast(kernels):
    x, weight, bias = make_router(50, 8)
    weight = weight.float().requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        routing = route(x, weight, bias, 2, renormalize=True, scale=1.0)
    assert routing.weights.dtype == routing.scores.dtype == torch.float32
    assert not routing.scores.requires_grad and not routing.cutoff.requires_grad
    assert relative_error(routing.scores, (x.double() @ weight.double().T).sigmoid()) < 1e-6
    assert torch.autograd.grad(routing.weights[:, 0].sum(), weight)[0].dtype == torch.float32


def test_ties_go_to_the_lower_index(kernels):
    assert route_logits([[0.0, 1.0, 0.0, 1.0, 0.0]], [0.0] * 5, top_k=3).experts.tolist() == [[1, 3, 0]]


@pytest.mark.parametrize("poison", [float("nan"), -float("nan"), float("inf")])
def test_non_finite_scores_still_give_distinct_experts_and_whole_counts(kernels, poison):
    x, weight, bias = make_router(4, 5)
    x[1] = poison
    routing = route(x, weight, bias, 3, renormalize=True, scale=1.0)
    assert routing.experts[1].tolist() == [0, 1, 2]
    assert routing.weights.isnan().all(1).tolist() == [False, True, False, False]
    load, histogram = count_routing(routing, bias, None, 10)
    assert load.sum() == 12
    assert histogram.sum(1).tolist() == [4] * 5


@pytest.mark.parametrize(("tokens", "num_experts", "top_k"), SIZES)
@pytest.mark.parametrize("masked", [False, True])
def test_counts_match_a_histogram_of_the_unmasked_tokens(kernels, tokens, num_experts, top_k, masked):
    x, weight, bias = make_router(tokens, num_experts)
    routing = reference.route(x, weight, bias, top_k, True, 1.0)
    mask = torch.arange(tokens, device=DEVICE) % 3 > 0 if masked else None
    load, histogram = count_routing(routing, bias, mask, 101)  # Odd, or a lone expert's margin lies on an edge.

    kept = slice(None) if mask is None else mask
    margins = (routing.cutoff[:, None] - routing.scores)[kept].T.double().cpu()
    expected = [row.histc(101, bias.min().item() - 1, bias.max().item() + 1) for row in margins]
    assert load.dtype == histogram.dtype == torch.int32
    assert load.tolist() == routing.experts[kept].flatten().bincount(minlength=num_experts).tolist()
    assert histogram.tolist() == torch.stack(expected).tolist()


@pytest.mark.parametrize("top_k", [0, 9])
def test_impossible_top_k_is_refused(top_k):
    with pytest.raises(ValueError, match=f"cannot choose {top_k} of 8"):
        route(*make_router(4, 8), top_k, renormalize=True, scale=1.0)


def routers():
    for width, num_experts, top_k in [(1024, 128, 8), (7168, 896, 16)]:
        x = torch.empty(4096, width, device="meta", dtype=torch.bfloat16, requires_grad=True)
        bias = torch.empty(num_experts, device="meta")
        routing = route(x, x.new_empty(num_experts, width), bias, top_k, renormalize=True, scale=1.0)
        routing.weights.sum().backward()
        count_routing(routing, bias, x.new_empty(len(x), dtype=torch.bool), 1000)


@pytest.mark.slow
@pytest.mark.parametrize("target", CARDS)
def test_kernels_fit(target):
    assert_fits(target, routers)
