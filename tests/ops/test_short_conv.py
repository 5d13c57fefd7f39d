from functools import partial

import pytest
import torch
import torch.nn.functional as F

from k3lab.ops.dispatch import KernelError, use_kernels
from k3lab.ops.documents import Documents
from k3lab.ops.short_conv import short_conv
from tests.ops.helpers import DEVICE, DTYPE, assert_matches_float64

TOLERANCE = 4e-3 if torch.bfloat16 == DTYPE else 1e-6


def run(path, lengths, x, weight):
    with use_kernels(path):
        return short_conv(x, weight, Documents.from_lengths(lengths, DEVICE))


def each_document_alone(lengths, x, weight):
    padded = (F.pad(document.T, (weight.size(2) - 1, 0)) for document in x.split(lengths))
    return F.silu(torch.cat([F.conv1d(document, weight, groups=len(weight)).T for document in padded]))


def random_inputs(tokens, channels, taps):
    return {
        "x": torch.randn(tokens, channels, device=DEVICE, dtype=DTYPE),
        "weight": torch.randn(channels, 1, taps, device=DEVICE),
    }


@pytest.mark.parametrize("path", ["torch", "triton"])
@pytest.mark.parametrize(
    ("lengths", "channels", "taps"), [([1, 2, 3, 23, 4, 1, 1, 100], 70, 4), ([2], 300, 4), ([9, 1, 30], 64, 2)]
)
def test_packed_documents_are_convolved_as_if_alone(path, lengths, channels, taps):
    inputs = random_inputs(sum(lengths), channels, taps)
    assert_matches_float64(partial(run, path, lengths), partial(each_document_alone, lengths), inputs, TOLERANCE)


def test_kernels_read_a_slice_of_a_merged_projection():
    assert_matches_float64(
        lambda x, weight: run("triton", [7, 13], x[:, 64:128], weight[:64]),
        lambda x, weight: each_document_alone([7, 13], x[:, 64:128], weight[:64]),
        random_inputs(20, 192, 4),
        TOLERANCE,
    )


def test_long_filters_run_in_pytorch_only():
    inputs = random_inputs(12, 8, 7)
    assert_matches_float64(partial(run, "torch", [3, 9]), partial(each_document_alone, [3, 9]), inputs, TOLERANCE)
    with pytest.raises(KernelError, match="at most 4 taps"):
        run("triton", [3, 9], **inputs)


def test_documents_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"expects x \[5, channels\]"):
        run("triton", [5], **random_inputs(4, 8, 4))
