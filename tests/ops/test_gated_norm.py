from functools import partial

import pytest
import torch
import torch.nn.functional as F

from k3lab.ops.dispatch import use_kernels
from k3lab.ops.gated_norm import gated_rms_norm
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64

TOLERANCE = 4e-3 if torch.bfloat16 == DTYPE else 1e-6
EPS = 1e-5


def run(path, o, gate_logits, gain):
    with use_kernels(path):
        return gated_rms_norm(o, gate_logits, gain, EPS)


def definition(o, gate_logits, gain):
    return gate_logits.sigmoid() * F.rms_norm(o, gain.shape, gain, EPS)


def random_inputs(*shape):
    o, gate_logits = (torch.randn(shape, device=DEVICE, dtype=DTYPE) for _ in range(2))
    return {"o": 0.01 * o, "gate_logits": 4 * gate_logits, "gain": torch.randn(shape[-1], device=DEVICE)}


@pytest.mark.parametrize("path", ["torch", "triton"])
@pytest.mark.parametrize("shape", [(1, 1, 32), (77, 3, 60), (45, 2, 128)])
def test_matches_the_definition(path, shape):
    assert_matches_float64(partial(run, path), definition, random_inputs(*shape), TOLERANCE)


def test_kernels_read_gates_from_a_merged_projection():
    assert_matches_float64(
        lambda o, gate_logits, gain: run("triton", o[:, :2], gate_logits[:, 1:], gain),
        lambda o, gate_logits, gain: definition(o[:, :2], gate_logits[:, 1:], gain),
        random_inputs(9, 3, 32),
        TOLERANCE,
    )


def test_a_gain_per_head_is_refused():
    with pytest.raises(ValueError, match=r"gain \[width\]"):
        run("triton", **random_inputs(4, 2, 8) | {"gain": torch.ones(16)})
