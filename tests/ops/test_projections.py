import pytest
import torch
from torch import nn

from k3lab.ops.projections import project, project_and_add_jointly, project_jointly
from tests.ops.helpers import DEVICE, relative_error


def separately(x, *layers):
    return tuple(layer(x) for layer in layers)


def linear(out_features, **options):
    return nn.Linear(24, out_features, **{"bias": False, "device": DEVICE} | options)


def results(function, x, layers, autocast=False, used=slice(None)):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        outputs = function(x, *layers)
    leaves = [leaf for leaf in (x, *nn.ModuleList(layers).parameters()) if leaf.requires_grad]
    loss = sum(out.float().sin().sum() for out in outputs[used])
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def assert_same_as_calling_each(x, layers, tolerance=1e-6, **options):
    actual, expected = (results(function, x, layers, **options) for function in (project_jointly, separately))
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert relative_error(ours, theirs) < tolerance


@pytest.mark.parametrize("shape", [(7, 24), (2, 3, 24), (0, 24)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_equals_calling_each_layer(shape, autocast):
    x = torch.randn(shape, device=DEVICE, requires_grad=True)
    assert_same_as_calling_each(
        x, [linear(16), linear(3), linear(40), linear(6)], 1e-2 if autocast else 1e-6, autocast=autocast
    )


def test_frozen_weights_unused_outputs_and_a_repeated_layer():
    x, twice = torch.randn(7, 24, device=DEVICE, requires_grad=True), linear(5)
    layers = [linear(16), linear(8).requires_grad_(False), twice, twice]
    assert_same_as_calling_each(x, layers, used=slice(1, None))
    assert_same_as_calling_each(x.detach(), layers)


def test_layers_that_do_more_than_multiply_are_called():
    hooked, patched = linear(8), linear(8)
    hooked.register_forward_hook(lambda layer, inputs, out: 2 * out)
    patched.forward = lambda x: x @ patched.weight.T + 1
    normed = nn.utils.parametrizations.weight_norm(linear(8))
    layers = [hooked, linear(8), nn.Identity(), linear(8, bias=True), patched, normed]
    assert_same_as_calling_each(torch.randn(7, 24, device=DEVICE, requires_grad=True), layers)


@pytest.mark.parametrize("kinds", ["plain plain plain", "identity plain", "frozen plain", "plain biased", "identity"])
@pytest.mark.parametrize("autocast", [False, True])
def test_sums_equal_adding_each_layers_result(kinds, autocast):
    make = {"plain": linear(24), "identity": nn.Identity(), "biased": linear(24, bias=True)}
    layers = [make.get(kind) or linear(24).requires_grad_(False) for kind in kinds.split()]
    x = torch.randn(len(layers), 7, 24, device=DEVICE, requires_grad=True)
    before = x.detach().clone()
    sides = (
        lambda x, *layers: [project_and_add_jointly(*zip(x, layers, strict=True))],
        lambda x, *layers: [sum(layer(part) for part, layer in zip(x, layers, strict=True))],
    )
    for ours, theirs in zip(*(results(side, x, layers, autocast) for side in sides), strict=True):
        assert relative_error(ours, theirs) < (2e-2 if autocast else 1e-6)
    assert torch.equal(x, before)


def test_global_hooks_see_every_layer():
    layers, seen = [linear(8), linear(4)], []
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, out: seen.append(layer)):
        project_jointly(torch.randn(7, 24, device=DEVICE), *layers)
    assert seen == layers


@pytest.mark.gpu
def test_float32_weight_gradients_are_not_rounded():
    layer, x = linear(16), torch.randn(512, 24, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        (out,) = project(x, layer)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    assert relative_error(layer.weight.grad, upstream.double().T @ x.double()) < 1e-5
