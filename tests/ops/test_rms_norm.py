import pytest
import torch
import torch.nn.functional as F

from k3lab.ops.dispatch import use_kernels
from k3lab.ops.projections import project_jointly
from k3lab.ops.rms_norm import rms_norm
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64

TOLERANCE = 4e-3 if torch.bfloat16 == DTYPE else 1e-6


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize(
    ("shape", "width"),
    [((37, 20), 20), ((19, 320), 256), ((3, 5, 100), 99), ((2, 7168), 7168), ((3, 1), 1), ((70_001, 384), 384)],
    ids=str,
)
def test_matches_float64_on_whole_and_sliced_rows(kernels, shape, width):
    if shape[0] > 1000 and DEVICE == "cpu":
        pytest.skip("too large for the interpreter")
    inputs = {"x": 0.01 * torch.randn(shape, device=DEVICE, dtype=DTYPE), "gain": torch.randn(width, device=DEVICE)}
    with use_kernels(kernels):
        assert_matches_float64(
            lambda x, gain: rms_norm(x[..., :width], gain, 1e-4),
            lambda x, gain: F.rms_norm(x[..., :width], [width], gain, 1e-4),
            inputs,
            TOLERANCE,
        )


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_half_precision_has_float32_statistics_and_keeps_its_dtype(kernels):
    x = torch.full((2, 8), 1000.0, device=DEVICE, dtype=torch.float16)  # Its square overflows float16.
    with use_kernels(kernels), torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(rms_norm(x, torch.ones(8, device=DEVICE), 1e-5), torch.ones_like(x))


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_no_rows_give_a_zero_gradient(kernels):
    gain = torch.ones(8, device=DEVICE, requires_grad=True)
    with use_kernels(kernels):
        rms_norm(torch.empty(0, 8, device=DEVICE), gain, 1e-5).sum().backward()
    assert gain.grad.tolist() == [0] * 8


def test_a_projection_keeps_the_norms_input_in_place_of_its_output():
    x, gain = torch.randn(5, 16, device=DEVICE, requires_grad=True), torch.randn(16, device=DEVICE)
    layer = torch.nn.Linear(16, 8, bias=False, device=DEVICE)
    with use_kernels("triton"):
        normalised = rms_norm(x, gain, 1e-5)
    (out,) = project_jointly(normalised, layer)
    assert normalised.data_ptr() not in [kept.data_ptr() for kept in out.grad_fn.saved_tensors]
    out.sum().backward()
    torch.testing.assert_close(layer.weight.grad, normalised.sum(0).expand(8, -1))


def test_a_gain_of_another_width_is_refused():
    with pytest.raises(ValueError, match="does not fit rows of width 8"):
        rms_norm(torch.ones(2, 8), torch.ones(4), 1e-5)
