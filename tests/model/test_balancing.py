import torch
from torch.testing import assert_close

from k3lab.model.balancing import NUM_BINS, quantile_bias, sign_step_bias
from k3lab.ops.routing import count_routing, route


def routed(x, weight, bias):
    routing = route(x, weight, bias, 2, renormalize=True, scale=1.0)
    return routing, *count_routing(routing, bias, None, NUM_BINS)


def test_the_histogram_comes_within_a_bin_of_the_exact_quantile():
    bias = 0.1 * torch.randn(8)
    routing, _, histogram = routed(torch.randn(8000, 16), 0.3 * torch.randn(8, 16), bias)
    exact = (routing.cutoff[:, None] - routing.scores).sort(0).values[8000 * 2 // 8]
    bin_width = (bias.max() - bias.min() + 2).item() / NUM_BINS
    assert_close(quantile_bias(bias, histogram, 2), exact - exact.mean(), atol=bin_width, rtol=0)


def test_a_skewed_load_evens_out_in_a_few_steps():
    x, weight, bias = torch.randn(4000, 16) + 1, 0.3 * torch.randn(8, 16), torch.zeros(8)
    loads = []
    for _ in range(12):
        _, load, histogram = routed(x, weight, bias)
        loads.append(load)
        bias = quantile_bias(bias, histogram, 2)
    assert loads[0].max() > 2000
    assert loads[-1].max() < 1100


def test_a_step_without_tokens_leaves_the_bias():
    bias = torch.randn(3, 8)
    assert torch.equal(quantile_bias(bias, torch.zeros(3, 8, NUM_BINS, dtype=torch.long), 2), bias)


def test_the_sign_step_tells_apart_counts_that_bfloat16_would_merge():
    load = torch.tensor([40_001, 40_000, 39_999])
    assert sign_step_bias(torch.zeros(3), load, 0.5).tolist() == [-0.5, 0, 0.5]
