from functools import partial

import pytest
import torch

from k3lab.ops.experts import routed_experts
from k3lab.ops.glu.reference import glu
from k3lab.ops.microscaling import MXFP4, MXFP8, fake_quantize, reference
from tests.ops.helpers import DEVICE, outputs_and_gradients, relative_error
from tests.ops.test_experts import CAPS, kernels, make_layer  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("kernels")


def group(*values):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]], device=DEVICE)


@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**-20, 2.0**9])
def test_mxfp4_rounds_ties_to_even_and_saturates(scale):
    given = group(7.9, 5.0, 5.1, 3.5, 2.5, 1.75, 1.25, 0.75, 0.25, 0.26)
    stored = group(6.0, 4.0, 6.0, 4.0, 2.0, 2.0, 1.0, 1.0, 0.0, 0.5)
    assert torch.equal(fake_quantize(given * scale, MXFP4), stored * scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp8_is_pytorchs_e4m3_under_each_groups_scale(dtype):
    x = (torch.randn(67, 96) * (4 * torch.randn(67, 96)).exp()).to(DEVICE, dtype)
    groups = x.float().view(67, 3, 32)
    scales = 2 ** (groups.abs().amax(-1, keepdim=True).double().log2().floor().float() - 8)
    expected = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales
    assert torch.equal(fake_quantize(x.T.contiguous().T, MXFP8), expected.view_as(x).to(dtype))


@pytest.mark.parametrize("format", [MXFP4, MXFP8])
def test_rounding_twice_changes_nothing_and_gradients_pass_straight_through(format):
    x = torch.cat([torch.randn(9, 64), torch.zeros(1, 64), 1e-38 * torch.randn(1, 64)]).to(DEVICE).requires_grad_()
    once, upstream = fake_quantize(x, format), torch.randn_like(x)
    assert torch.equal(once, reference.rounded(x, format))
    assert torch.equal(fake_quantize(once, format), once)
    assert torch.equal(torch.autograd.grad(once, x, upstream)[0], upstream)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_rounded_away(value):
    assert not fake_quantize(group(value, 1.0), MXFP4)[0, 0].isfinite()


def test_experts_round_the_input_of_every_product():
    def by_token(x, weights, gate_proj, up_proj, down_proj):
        x = reference.fake_quantize(x, MXFP8)[:, None, :, None]
        gate, up = ((matrix[experts] @ x)[..., 0] for matrix in (gate_proj, up_proj))
        hidden = reference.fake_quantize(weights[..., None] * glu(gate, up, CAPS), MXFP8)
        return (down_proj[experts] @ hidden[..., None]).sum((1, 3))

    experts, inputs = make_layer(21, 3, 2, 64, 32, torch.float32)
    actual = outputs_and_gradients(partial(routed_experts, experts=experts, caps=CAPS, activations=MXFP8), inputs)
    errors = {name: relative_error(actual[name], t) for name, t in outputs_and_gradients(by_token, inputs).items()}
    assert max(errors.values()) < 5e-3, errors  # A value may round the other way.
    unrounded = routed_experts(**inputs, experts=experts, caps=CAPS)
    assert relative_error(actual["output 0"], unrounded) > 2e-2
