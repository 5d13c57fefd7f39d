from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from k3lab.ops.card import Card
from k3lab.ops.cross_entropy import linear_cross_entropy
from k3lab.ops.dispatch import use_kernels
from k3lab.ops.experts import routed_experts, tiles
from k3lab.ops.glu import glu
from k3lab.ops.glu.reference import glu as plain_glu
from k3lab.ops.microscaling import MXFP8
from k3lab.ops.routing import count_routing, route
from tests.ops.compile_for import CARDS, assert_fits
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64, outputs_and_gradients, relative_error

CAPS = (4.0, 25.0)
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    with use_kernels(request.param):
        yield


@pytest.fixture(autouse=True)
def fresh_memory_is_poisoned(monkeypatch):
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *shape, **options):
        tensor = new_empty(self, *shape, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def make_layer(tokens, num_experts, top_k, width, hidden, dtype=DTYPE, device=DEVICE):
    """The chosen experts, with low indices favoured, and the differentiable inputs."""
    experts = (torch.rand(tokens, num_experts) + torch.linspace(0.3, 0, num_experts)).topk(top_k).indices.to(device)
    normal = partial(torch.randn, device=device, dtype=dtype)
    return experts, {
        "x": normal(tokens, width),
        "weights": torch.rand(tokens, top_k, device=device, dtype=torch.promote_types(dtype, torch.float32)),
        "gate_proj": normal(num_experts, hidden, width) * 2 / width**0.5,
        "up_proj": normal(num_experts, hidden, width) * 8 / width**0.5,
        "down_proj": normal(num_experts, width, hidden) / hidden**0.5,
    }


def expert_by_expert(x, experts, weights, gate_proj, up_proj, down_proj, caps):
    out = torch.zeros_like(x)
    for expert, (gate, up, down) in enumerate(zip(gate_proj, up_proj, down_proj, strict=True)):
        tokens, places = (experts == expert).nonzero().T
        outputs = plain_glu(x[tokens] @ gate.T, x[tokens] @ up.T, caps) @ down.T
        out = out.index_add(0, tokens, weights[tokens, places, None] * outputs)
    return out


def assert_matches_the_loop(experts, inputs, caps=CAPS):
    function, loop = (partial(f, experts=experts, caps=caps) for f in (routed_experts, expert_by_expert))
    assert_matches_float64(function, loop, inputs, TOLERANCE[inputs["x"].dtype])


@pytest.mark.parametrize(
    ("sizes", "caps"),
    [((150, 3, 2, 32, 32), CAPS), ((41, 5, 3, 70, 21), None), ((1, 6, 2, 24, 72), CAPS), ((128, 1, 1, 8, 8), CAPS)],
    ids=str,
)
def test_matches_a_loop_over_experts(kernels, sizes, caps):
    assert_matches_the_loop(*make_layer(*sizes), caps)


def test_programs_that_take_several_tiles_each_match_the_loop(monkeypatch):
    monkeypatch.setattr("k3lab.ops.experts.function.card", lambda _: Card(80, 0, multiprocessors=1))
    with use_kernels("triton"):
        assert_matches_the_loop(*make_layer(150, 3, 2, 16, 16))


def test_reference_is_exact_in_float64():
    assert_matches_the_loop(*make_layer(200, 7, 3, 10, 6, torch.float64))


@pytest.mark.parametrize("capability", [80, 90])
def test_each_cards_tiles_match_the_loop(monkeypatch, capability):
    if DEVICE == "cuda" and capability == 90 and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper's shared memory")
    chosen = tiles.choose_tiles(Card(capability, 0, 1), torch.float16, 272, 144)
    monkeypatch.setattr("k3lab.ops.experts.function.choose_tiles", lambda *_: chosen)
    with use_kernels("triton"):
        assert_matches_the_loop(*make_layer(140, 2, 2, 272, 144, torch.float16))


def test_idle_experts_get_exactly_zero_gradients_under_total_skew(kernels):
    _, inputs = make_layer(150, 6, 2, 32, 32)
    experts = torch.tensor([4, 1], device=DEVICE).expand(150, 2)
    assert_matches_the_loop(experts, inputs)
    results = outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS), inputs)
    for name in ("dgate_proj", "dup_proj", "ddown_proj"):
        assert results[name].flatten(1).any(1).tolist() == [False, True, False, False, True, False]


@pytest.mark.parametrize(("tokens", "num_experts", "top_k"), [(300, 5, 3), (3, 70, 16)])
def test_sort_is_stable_and_pads_each_expert_to_whole_tiles(tokens, num_experts, top_k):
    from k3lab.ops.experts.sorting import sort_by_expert

    experts, inputs = make_layer(tokens, num_experts, top_k, 1, 1)
    rows = sort_by_expert(experts, inputs["weights"], num_experts)
    owners, order = experts.flatten().sort(stable=True)
    num_tiles = (owners.bincount(minlength=num_experts) + 127) // 128
    assert rows.bounds.tolist() == [0, *(128 * num_tiles.cumsum(0)).tolist()]
    assert (rows.slots.flatten()[order].diff() > 0).all()
    assert torch.equal(rows.owners[rows.slots // 128].long(), experts)
    assert (rows.owners[num_tiles.sum() :] == -1).all()
    assert rows.tokens[rows.slots].tolist() == [[token] * top_k for token in range(tokens)]
    assert torch.equal(rows.weights[rows.slots], inputs["weights"])
    assert rows.weights[: rows.bounds[-1]].count_nonzero() == experts.numel()
    loads = experts.flatten().bincount(minlength=num_experts)
    assert torch.equal(rows.busiest.long(), loads.argsort(descending=True, stable=True))


@pytest.mark.parametrize("trained", ["x", "weights", "up_proj", "down_proj"])
def test_frozen_inputs_and_checkpointing_change_nothing(kernels, trained):
    experts, inputs = make_layer(20, 2, 2, 16, 16)
    function = partial(routed_experts, experts=experts, caps=CAPS)
    expected = outputs_and_gradients(function, inputs)
    leaf = {trained: inputs.pop(trained)}
    actual = outputs_and_gradients(partial(checkpoint, function, use_reentrant=False, **inputs), leaf)
    with torch.inference_mode():
        assert torch.equal(function(**inputs, **leaf), expected["output 0"])
    for name, result in actual.items():
        assert torch.equal(result, expected[name])


def test_float32_matrices_get_unrounded_gradients_from_half_precision_tokens():
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    experts, inputs = make_layer(50, 2, 2, 32, 32, dtype)
    inputs |= {name: tensor.float() for name, tensor in inputs.items() if name.endswith("proj")}
    with use_kernels("triton"), torch.autocast(DEVICE, dtype):
        assert_matches_the_loop(experts, inputs)
        results = outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS), inputs)
    assert results["output 0"].dtype == dtype
    for name in ("dgate_proj", "dup_proj", "ddown_proj"):
        assert not torch.equal(results[name], results[name].to(dtype).float())


def test_no_tokens_give_zero_gradients():
    experts, inputs = make_layer(0, 4, 2, 16, 16)
    results = outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS), inputs)
    assert results["output 0"].shape == (0, 16)
    assert not results["ddown_proj"].any()


def test_mismatched_shapes_are_refused():
    experts, inputs = make_layer(5, 4, 2, 16, 8)
    with pytest.raises(ValueError, match=r"must be .*\(4, 16, 8\)\], got .*\(4, 8, 16\)\]"):
        routed_experts(experts=experts, caps=CAPS, **inputs | {"down_proj": inputs["up_proj"]})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((5001, 128, 8, 512, 384), torch.bfloat16),
        ((1001, 896, 16, 128, 128), torch.bfloat16),
        ((20001, 8, 2, 64, 48), torch.bfloat16),
        ((20001, 8, 2, 400, 136), torch.bfloat16),
        ((9001, 8, 2, 200, 136), torch.float32),
    ],
    ids=str,
)
def test_real_sizes_match_the_loop_and_repeat_exactly(sizes, dtype):
    experts, inputs = make_layer(*sizes, dtype)
    assert_matches_the_loop(experts, inputs)
    first, second = (outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS), inputs) for _ in "12")
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.gpu
def test_rows_past_two_billion_elements():
    """Only the last tokens have an upstream gradient, so they alone must give the same results."""
    experts, inputs = make_layer(2**19 + 1000, 128, 8, 512, 384)
    experts[-100:] = torch.arange(120, 128)

    def last_tokens(function, kept, x, weights, **matrices):
        return function(x[kept], experts[kept], weights[kept], caps=CAPS, **matrices)[-100:]

    actual = outputs_and_gradients(partial(last_tokens, routed_experts, slice(None)), inputs)
    expected = outputs_and_gradients(partial(last_tokens, routed_experts, slice(-100, None)), inputs)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 2e-3


@pytest.mark.gpu
def test_new_token_counts_neither_compile_nor_wait_for_the_device(monkeypatch):
    from triton import knobs

    _, inputs = make_layer(2048, 128, 8, 512, 384)
    x, _, *matrices = (tensor.requires_grad_() for tensor in inputs.values())
    router, bias = torch.randn(128, 512, device="cuda", requires_grad=True), torch.zeros(128, device="cuda")

    def step(tokens):
        routing = route(x[:tokens], router, bias, 8, renormalize=True, scale=1.0)
        count_routing(routing, bias, routing.cutoff > 0, 1000)
        out = routed_experts(x[:tokens], routing.experts, routing.weights, *matrices, CAPS)
        linear_cross_entropy(glu(out, out, CAPS), router, routing.experts[:, 0]).backward()

    step(2048)
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **launch: compiled.append(launch["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in (1, 16, 333):
            step(tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not compiled


def run_on_meta(*sizes, dtype):
    experts, inputs = make_layer(*sizes, dtype, "meta")
    outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS, activations=MXFP8), inputs)


def small_layer():
    run_on_meta(1024, 128, 8, 512, 384, dtype=torch.bfloat16)


def float32_layer():
    run_on_meta(1024, 128, 8, 512, 384, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "layer"), [*((target, small_layer) for target in CARDS), ("sm_89", float32_layer)])
def test_kernels_fit(target, layer):
    assert_fits(target, layer)
