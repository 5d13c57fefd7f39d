import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from k3lab.ops.dispatch import use_kernels
from k3lab.ops.placement import Placement, place_experts
from tests.ops.compile_for import assert_fits
from tests.ops.helpers import DEVICE


@st.composite
def any_loads(draw, most_ranks):
    """From even to all on one expert, with many ties and zeros."""
    ranks, experts = draw(st.integers(1, most_ranks)), draw(st.integers(1, 5))
    load = st.integers(0, 3) | st.integers(0, 100) | st.sampled_from([0, 100_000])
    return torch.tensor(draw(st.lists(load, min_size=ranks * experts, max_size=ranks * experts))).view(ranks, experts)


def place(loads, path="torch"):
    with use_kernels(path):
        return Placement(*(part.cpu() for part in place_experts(loads.to(DEVICE))))


def assert_balanced(loads):
    (ranks, experts), allocation = loads.shape, place(loads).allocation(loads)
    assert (allocation >= 0).all() and torch.equal(allocation.sum(0), loads.flatten())  # Nothing is dropped.
    assert ((allocation.sum(1) * ranks - loads.sum()).abs() < ranks).all()
    foreign = (allocation.view(ranks, ranks, experts) > 0) & ~torch.eye(ranks, dtype=torch.bool)[..., None]
    assert foreign.any(2).sum(1).max() <= 1 and foreign.sum((1, 2)).max() <= experts
    assert not foreign.flatten(1).any(1).all()  # At most ranks - 1 are filled.
    return allocation


@settings(deadline=None, max_examples=150, database=None)
@given(any_loads(most_ranks=9))
@example(torch.tensor([[0, 0], [0, 0]]))
def test_any_skew_is_evened_out_with_copies_from_one_donor(loads):
    assert_balanced(loads)


@pytest.mark.parametrize("busy", [[417], range(16), range(14, 896)], ids=["one expert", "sixteen", "all but a rank's"])
def test_k3_s_experts_on_64_ranks_each_compute_exactly_their_share(busy):
    total, loads = 64 * 8192 * 16, torch.zeros(896, dtype=torch.int64)
    loads[list(busy)] = (total + torch.arange(len(busy))) // len(busy)
    assert assert_balanced(loads.view(64, 14)).sum(1).tolist() == [8192 * 16] * 64


def test_a_worked_example():
    donors, taken = place(torch.tensor([[9, 5], [1, 1], [4, 4]]))
    assert donors.tolist() == [0, 0, 2] and taken.tolist() == [[0, 0], [6, 0], [0, 0]]


def test_a_donor_that_gives_too_much_borrows_in_turn():
    donors, taken = place(torch.tensor([[13], [12], [5]]))
    assert donors.tolist() == [1, 1, 0] and taken.tolist() == [[2], [0], [5]]


@settings(deadline=None, max_examples=12, database=None, derandomize=True)
@given(any_loads(most_ranks=5))
@example(torch.tensor([[7, 7, 2], [0, 0, 0], [9, 9, 9], [1, 0, 1], [0, 2, 0]]))
def test_the_kernel_makes_the_reference_s_plan(loads):
    torch.testing.assert_close(place(loads, "triton"), place(loads))


def test_planning_reads_no_value_on_the_host():
    loads = torch.empty(3, 2, dtype=torch.int64, device="meta")
    assert place_experts(loads).allocation(loads).shape == (3, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["torch", "triton"])
def test_planning_on_a_gpu_never_waits(path):
    loads = (torch.randn(64, 14).exp() * 9000).long()
    on_gpu, expected = loads.cuda(), place_experts(loads).allocation(loads)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with use_kernels(path):
            allocation = place_experts(on_gpu).allocation(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(allocation.cpu(), expected)


def plan_for_k3():
    place_experts(torch.ones(64, 14, dtype=torch.int64))


@pytest.mark.slow
def test_the_kernel_compiles():
    assert_fits("sm_90", plan_for_k3)
