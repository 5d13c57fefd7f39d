"""Several linear layers that share an input or an output, in fewer trips through memory."""

from functools import reduce
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules import module as torch_module

from k3lab.ops import recompute


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer.

    On CUDA the plain bias-free linear layers among them share one backward pass, which sums the gradient of `x`
    inside its matrix products and writes float32 weight gradients without rounding them first.
    """
    if not (x.is_cuda and torch.is_grad_enabled()):
        return tuple(layer(x) for layer in layers)
    return project_jointly(x, *layers)


def project_jointly(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    plain = {index: layer.weight for index, layer in enumerate(layers) if _only_multiplies(layer)}
    # A narrow product costs its trips through x and little else, so the narrow ones share theirs.
    narrow = [index for index, weight in plain.items() if 4 * len(weight) <= x.shape[-1]]
    groups = [[index] for index in plain if index not in narrow] + ([narrow] if narrow else [])
    weights = [torch.cat([plain[index] for index in group]) if group[1:] else plain[group[0]] for group in groups]

    outputs: dict[int, Tensor] = {}
    for group, joined in zip(groups, _Projections.apply(None, x, *weights) if groups else (), strict=True):
        parts = joined.split([len(plain[index]) for index in group], -1) if group[1:] else [joined]
        outputs |= {index: part.contiguous() for index, part in zip(group, parts, strict=True)}
    return tuple(outputs[index] if index in plain else layer(x) for index, layer in enumerate(layers))


def project_and_add(*terms: tuple[Tensor, nn.Module]) -> Tensor:
    """Σ `layer(x)` over pairs of x [tokens, width] and a layer. On CUDA, plain ones add inside their products."""
    if terms[0][0].is_cuda and torch.is_grad_enabled():
        return project_and_add_jointly(*terms)
    return reduce(torch.add, (layer(x) for x, layer in terms))


def project_and_add_jointly(*terms: tuple[Tensor, nn.Module]) -> Tensor:
    total, others = None, []
    for x, layer in terms:
        if _only_multiplies(layer):
            (total,) = _Projections.apply(total, x, layer.weight)
        else:
            others.append(layer(x))
    return reduce(torch.add, others if total is None else [total, *others])


def project_up(latent: Tensor, layer: nn.Module) -> Tensor:
    """`layer(latent)`, for a narrow latent and a wide result. Kernels keep the latent for backward, not the result."""
    out = layer(latent)
    if _only_multiplies(layer) and out._base is None and latent.dtype == out.dtype:
        return recompute.recomputable(out, _linear, latent, layer.weight)
    return out


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.to(x.dtype))


def matmul_into(dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in `dtype`. CUDA hands over its float32 accumulator unrounded."""
    if a.is_cuda and dtype == torch.float32 and a.element_size() == 2:
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a, b).to(dtype)


def _only_multiplies(layer: nn.Module) -> TypeGuard[nn.Linear]:
    return (
        type(layer) is nn.Linear
        and layer.bias is None
        and type(layer.weight) in (nn.Parameter, Tensor)
        and "forward" not in vars(layer)
        and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
        and not torch_module._has_any_global_hook()
    )


class _Projections(torch.autograd.Function):
    """x times each weight. Given a `total`, there is one weight, and its product is added to that in place."""

    @staticmethod
    def forward(ctx: Any, total: Tensor | None, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weight_dtypes = [weight.dtype for weight in weights]
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
            x, weights = x.to(dtype), tuple(weight.to(dtype) for weight in weights)
        ctx.set_materialize_grads(False)
        ctx.input_shape = x.shape
        recompute.save(ctx, x if any(ctx.needs_input_grad[2:]) else None, *weights)
        if total is not None:
            ctx.mark_dirty(total)
            return (total.addmm_(x, weights[0].T),)
        return tuple(F.linear(x, weight) for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = recompute.load(ctx)
        x_grad: Tensor | None = None
        weight_grads: list[Tensor | None] = [None] * len(weights)
        for index, (weight, grad) in enumerate(zip(weights, output_grads, strict=True)):
            if grad is None:
                continue
            grad = grad.flatten(0, -2)
            if ctx.needs_input_grad[1]:
                x_grad = grad @ weight if x_grad is None else x_grad.addmm_(grad, weight)
            if ctx.needs_input_grad[2 + index]:
                weight_grads[index] = matmul_into(ctx.weight_dtypes[index], grad.T, x.flatten(0, -2))
        total_grad = output_grads[0] if ctx.needs_input_grad[0] else None
        return total_grad, None if x_grad is None else x_grad.view(ctx.input_shape), *weight_grads
