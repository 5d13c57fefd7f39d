"""Activations that are cheaper to compute again than to keep for the backward pass.

An operation that keeps its inputs anyway returns `recomputable(output, function, *inputs)`. An autograd function that
would keep that output, or a view of it, calls `save` and `load` in place of `ctx.save_for_backward` and
`ctx.saved_tensors`, and so keeps those inputs instead. To everything else the output is an ordinary tensor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class _Recipe(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    output_version: int


def recomputable(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`output`, noting that `function(*inputs)` gives the same values in the same layout, with or without autocast."""
    if output.requires_grad:
        vars(output)["recipe"] = _Recipe(function, inputs, output._version)
    return output


def save(ctx: Any, *tensors: Tensor | None) -> None:
    kept: list[Tensor | None] = []
    ctx.recipes = []
    for tensor in tensors:
        if tensor is not None and (recipe := _recipe_of(tensor)):
            kept += recipe.inputs
            view = (tensor.shape, tensor.stride(), tensor.storage_offset())
            ctx.recipes.append((recipe.function, len(recipe.inputs), *view))
        else:
            kept.append(tensor)
            ctx.recipes.append(None)
    ctx.save_for_backward(*kept)


def load(ctx: Any) -> list[Any]:
    """What `save` was given. For backward passes that are `once_differentiable`."""
    kept, tensors = iter(ctx.saved_tensors), []
    for recipe in ctx.recipes:
        if recipe is None:
            tensors.append(next(kept))
        else:
            function, count, *view = recipe
            tensors.append(function(*(next(kept) for _ in range(count))).as_strided(*view))
    return tensors


def _recipe_of(tensor: Tensor) -> _Recipe | None:
    base = tensor if tensor._base is None else tensor._base
    recipe = vars(base).get("recipe")
    return recipe if recipe and recipe.output_version == base._version else None
