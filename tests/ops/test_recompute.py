import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from k3lab.ops import recompute


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        recompute.save(ctx, None, x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        _, x = recompute.load(ctx)
        return 2 * x * grad


def sine(x):
    return recompute.recomputable(x.sin(), torch.sin, x)


def test_the_output_is_freed_though_a_view_of_it_was_saved():
    y = sine(torch.randn(4, 6, requires_grad=True))
    storage = weakref.ref(y.untyped_storage())
    squared = Square.apply(y.view(4, 2, 3)[1:, 1])
    del y
    assert squared.requires_grad and storage() is None


@pytest.mark.parametrize("call", [lambda f, x: f(x), partial(checkpoint, use_reentrant=False)], ids=["plain", "replay"])
def test_gradients_are_those_of_keeping_it(call):
    x = torch.randn(4, 6, requires_grad=True)
    actual = call(lambda x: Square.apply(sine(x).T[2:]), x)
    expected = x.sin().T[2:].square()
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_an_output_changed_in_place_is_kept():
    x = torch.randn(5, requires_grad=True)
    actual, expected = Square.apply(sine(x).add_(1)), (x.sin() + 1).square()
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))
