"""Several linear layers that share an input or an output, in fewer trips through memory."""

from functools import reduce
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules import module as torch_module

from k3lab.ops import recompute
from k3lab.ops.joint_gradient import JointGradient

UNCHANGED = nn.Identity()
"""For `project`: hands x on to one more reader, whose gradient then starts the sum."""


def project(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    """`layer(x)` for each layer.

    On CUDA the plain bias-free linear layers among them share one backward pass, which takes the gradient of `x` in a
    single product and writes float32 weight gradients without rounding them first.
    """
    if not (x.is_cuda and torch.is_grad_enabled()):
        return tuple(layer(x) for layer in layers)
    return project_jointly(x, *layers)


def project_jointly(x: Tensor, *layers: nn.Module) -> tuple[Tensor, ...]:
    plain = {index: layer.weight for index, layer in enumerate(layers) if _only_multiplies(layer)}
    if not plain:
        return tuple(layer(x) for layer in layers)
    if len(layers) == 1:
        return (_Product.apply(None, x, plain[0]),)

    # A narrow product costs its trips through x and little else, so the narrow ones share theirs.
    narrow = {index: weight for index, weight in plain.items() if 4 * len(weight) <= x.shape[-1]}
    wide = {index: weight for index, weight in plain.items() if index not in narrow}
    weights = [*wide.values(), *([_stacked(*narrow.values())] if narrow else [])]
    handed_on, *products = _Projections.apply(x, len(wide), *weights)
    outputs = dict(zip(wide, products, strict=False))
    if narrow:
        widths = [len(weight) for weight in narrow.values()]
        parts = products[-1].split([*widths, len(weights[-1]) - sum(widths)], -1)
        outputs |= {index: part.contiguous() for index, part in zip(narrow, parts, strict=False)}
    return tuple(
        outputs[index] if index in plain else layer(handed_on if layer is UNCHANGED else x)
        for index, layer in enumerate(layers)
    )


def project_and_add(*terms: tuple[Tensor, nn.Module]) -> Tensor:
    """Σ `layer(x)` over pairs of x [tokens, width] and a layer. On CUDA, plain ones add inside their products."""
    if terms[0][0].is_cuda and torch.is_grad_enabled():
        return project_and_add_jointly(*terms)
    return reduce(torch.add, (layer(x) for x, layer in terms))


def project_and_add_jointly(*terms: tuple[Tensor, nn.Module]) -> Tensor:
    total, others = None, []
    for x, layer in terms:
        if _only_multiplies(layer):
            total = _Product.apply(total, x, layer.weight)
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


def _stacked(*weights: Tensor) -> Tensor:
    """With rows of zeros up to a multiple of 8, or cuBLAS is slow."""
    missing = -sum(map(len, weights)) % 8
    return torch.cat([*weights, weights[0].new_zeros(missing, weights[0].size(1))] if missing else weights)


def _autocast(x: Tensor, *weights: Tensor) -> list[Tensor]:
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return [tensor.to(torch.get_autocast_dtype(x.device.type)) for tensor in (x, *weights)]
    return [x, *weights]


class _Product(torch.autograd.Function):
    """x times one weight, added in place to `total` if there is one."""

    @staticmethod
    def forward(ctx: Any, total: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight_dtype = weight.dtype
        x, weight = _autocast(x, weight)
        recompute.save(ctx, x if ctx.needs_input_grad[2] else None, weight)
        if total is None:
            return F.linear(x, weight)
        ctx.mark_dirty(total)
        return total.addmm_(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_total, wants_x, wants_weight) = recompute.load(ctx), ctx.needs_input_grad
        return (
            grad if wants_total else None,
            grad @ weight if wants_x else None,
            matmul_into(ctx.weight_dtype, grad.flatten(0, -2).T, x.flatten(0, -2)) if wants_weight else None,
        )


class _Projections(torch.autograd.Function):
    """x itself, then x times each weight. The first `num_wide` weights get their gradients from one product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, num_wide: int, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.num_wide, ctx.input_shape = num_wide, x.shape
        ctx.weight_dtype = reduce(torch.promote_types, (weight.dtype for weight in weights))
        handed_on, (x, *rounded) = x.view_as(x), _autocast(x, *weights)
        recompute.save(ctx, x if any(ctx.needs_input_grad[2:]) else None, *rounded)
        products = [F.linear(x, weight) for weight in rounded]
        ctx.of_x, ctx.of_products = JointGradient([handed_on]), JointGradient(products)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(handed_on)
        return handed_on, *products

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, x_grad: Tensor | None, *product_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, *weights = recompute.load(ctx)
        grads = ctx.of_products.collect(product_grads)
        if ctx.needs_input_grad[0] and x_grad is None:
            x_grad = (grads @ torch.cat(weights)).view(ctx.input_shape)
        elif ctx.needs_input_grad[0]:
            total = ctx.of_x.collect([x_grad]).to(grads.dtype)
            x_grad = total.addmm_(grads, torch.cat(weights)).view(ctx.input_shape)

        # The narrow ones stay apart: a few more columns would cost the wide product another wave of tiles.
        heights, weight_grads = [len(weight) for weight in weights], list[Tensor | None]()
        wanted = [want and grad is not None for want, grad in zip(ctx.needs_input_grad[2:], product_grads, strict=True)]
        parts = slice(ctx.num_wide), slice(ctx.num_wide, None)
        for part, columns in zip(parts, grads.split([sum(heights[part]) for part in parts], 1), strict=True):
            if any(wanted[part]):
                weight_grads += matmul_into(ctx.weight_dtype, columns.T, x.flatten(0, -2)).split(heights[part])
            else:
                weight_grads += [None] * len(heights[part])
        return x_grad, None, *(grad if want else None for grad, want in zip(weight_grads, wanted, strict=True))
