from functools import partial

import pytest
import torch
import torch.nn.functional as F

from k3lab.ops.dispatch import use_kernels
from k3lab.ops.glu import glu, reference
from k3lab.ops.projections import project_jointly
from tests.ops.compile_for import CARDS, assert_fits
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64

CAPS = (4.0, 25.0)
TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 3e-3}


def test_situ_is_bounded_and_tends_to_swiglu():
    gate, up = torch.randn(2, 50, 7, dtype=torch.float64)
    torch.testing.assert_close(glu(gate, up, (1e6, 1e6)), F.silu(gate) * up)
    torch.testing.assert_close(glu(gate, up, None), F.silu(gate) * up)
    assert glu(1e9 * gate, 1e9 * up, CAPS).abs().max() == 100


def test_sigmoid_takes_the_uncapped_gate():
    assert glu(torch.tensor([[-8.0]]), torch.tensor([[50.0]]), CAPS).item() == pytest.approx(-0.0311658, rel=1e-5)


@pytest.mark.parametrize("dtype", sorted({DTYPE, torch.float32}, key=str))
@pytest.mark.parametrize(
    ("caps", "deviation"), [(CAPS, 1e-3), (CAPS, 1), (CAPS, 5), (CAPS, 100), (None, 1), (None, 100)]
)
def test_kernels_match_float64_on_slices_of_one_projection(caps, deviation, dtype):
    def on_slices(function, merged):
        return function(merged[:, 3:153], merged[:, 153:303], caps)

    inputs = {"merged": deviation * torch.randn(37, 310, device=DEVICE, dtype=dtype)}
    with use_kernels("triton"):
        assert_matches_float64(partial(on_slices, glu), partial(on_slices, reference.glu), inputs, TOLERANCE[dtype])


def test_kernels_take_transposed_inputs():
    inputs = {name: torch.randn(9, 20, device=DEVICE, dtype=DTYPE).T for name in ("gate", "up")}
    with use_kernels("triton"):
        assert_matches_float64(partial(glu, caps=CAPS), partial(reference.glu, caps=CAPS), inputs, TOLERANCE[DTYPE])


def test_a_following_projection_recomputes_the_activation_instead_of_keeping_it():
    gate, up = (torch.randn(9, 16, device=DEVICE, dtype=DTYPE, requires_grad=True) for _ in range(2))
    down = torch.nn.Linear(16, 8, bias=False, device=DEVICE, dtype=DTYPE)
    with use_kernels("triton"):
        hidden = glu(gate, up, CAPS)
    (out,) = project_jointly(hidden, down)
    assert hidden.data_ptr() not in [tensor.data_ptr() for tensor in out.grad_fn.saved_tensors]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), down.weight) for y in (out, down(hidden))))


def test_unequal_branches_are_refused():
    with pytest.raises(ValueError, match=r"\[4, 8\] and \[4, 1\]"):
        glu(torch.ones(4, 8), torch.ones(4, 1), CAPS)


@pytest.mark.gpu
def test_rows_past_two_billion_elements():
    gate = torch.randn(2**19 + 3, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = glu(gate, gate, CAPS)
    (gradient,) = torch.autograd.grad(out, gate, out)
    last = gate.detach()[-3:].requires_grad_()
    expected = glu(last, last, CAPS)
    assert torch.equal(out[-3:], expected)
    assert torch.equal(gradient[-3:], torch.autograd.grad(expected, last, expected)[0])


def shared_expert():
    gate = torch.empty(4096, 768, device="meta", dtype=torch.bfloat16, requires_grad=True)
    glu(gate, gate, CAPS).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("target", CARDS)
def test_kernels_fit(target):
    assert_fits(target, shared_expert)
