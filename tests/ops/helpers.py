"""What every kernel test does: run two implementations, then compare outputs and gradients by relative error."""

import torch

# The interpreter's tl.dot is wrong in bfloat16, so without a GPU kernels are checked in float32.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32


def relative_error(actual, expected):
    expected = expected.detach().double()
    error = (actual.detach().double() - expected).norm() / expected.norm().clamp_min(1e-300)
    return error.nan_to_num(nan=float("inf")).item()


def outputs_and_gradients(function, inputs):
    """Outputs of `function(**inputs)`, and every input's gradient under fixed random upstream gradients."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    outputs = function(**leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else [out for out in outputs if out is not None]
    generator = torch.Generator().manual_seed(1)
    differentiable = [out for out in outputs if out.requires_grad]
    upstream = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in differentiable]
    gradients = torch.autograd.grad(differentiable, list(leaves.values()), upstream)
    named_outputs = {f"output {index}": out for index, out in enumerate(outputs)}
    return named_outputs | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def errors_against_float64(function, reference, inputs):
    actual = outputs_and_gradients(function, inputs)
    expected = outputs_and_gradients(reference, {name: tensor.double() for name, tensor in inputs.items()})
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def assert_matches_float64(function, reference, inputs, tolerance):
    errors = errors_against_float64(function, reference, inputs)
    assert max(errors.values()) < tolerance, errors
