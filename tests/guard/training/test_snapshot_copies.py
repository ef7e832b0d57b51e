"""Copies to the host on a real GPU, where streams overlap and memory can run out."""

import gc

import pytest
import torch

from fp8guard.training.state.host_buffers import HostBuffers

SIZE = 2**26


def state():
    return {str(index): torch.full((SIZE // 4,), float(index), device="cuda") for index in range(12)}


@pytest.mark.gpu
@pytest.mark.parametrize("staged", [False, True])
def test_later_writes_do_not_reach_a_copy(staged):
    live, buffers = state(), HostBuffers()
    for start in (1, 3, 5):
        torch.cuda._sleep(10**8)  # so that the host is far ahead
        torch._foreach_add_(list(live.values()), 1)
        buffers.fill(live, staged=staged)
        torch._foreach_add_(list(live.values()), 1)
        assert not torch.cuda.current_stream().query() or start == 1, "the host has waited"
        for name, copy in buffers.tensors.items():
            assert copy.is_pinned() and copy.aminmax() == (int(name) + start,) * 2


@pytest.mark.gpu
def test_the_memory_that_a_copy_went_through_is_the_users_at_once():
    gc.collect()
    torch.cuda.empty_cache()
    live, buffers = state(), HostBuffers()
    before, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((before + 14 * SIZE) / total)
    try:
        buffers.fill(live, staged=True)
        assert torch.cuda.memory_reserved() >= before + 12 * SIZE
        everything = torch.ones(13 * SIZE, dtype=torch.uint8, device="cuda")
        assert all(copy.aminmax() == (int(name),) * 2 for name, copy in buffers.tensors.items())
        torch._foreach_add_(list(live.values()), 1)
        buffers.fill(live, staged=True)  # and now there is no room
        assert all(copy.aminmax() == (int(name) + 1,) * 2 for name, copy in buffers.tensors.items())
        del everything
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_pinning_does_not_spoil_a_graph_that_is_being_captured():
    live, buffers, graph = state(), HostBuffers(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffers.prepare(live)
        while not buffers.ready:
            pass
        live["0"].add_(7)
    graph.replay()
    buffers.fill(live)
    assert buffers.tensors["0"].is_pinned() and buffers.tensors["0"][0] == 7


@pytest.mark.gpu
def test_nor_does_the_release_of_pinned_memory():
    live, buffers, graph = state(), HostBuffers(), torch.cuda.CUDAGraph()
    buffers.fill(live)
    with torch.cuda.graph(graph):
        del buffers
        live["0"].add_(7)
    graph.replay()
    assert live["0"][0] == 7


@pytest.mark.gpu
def test_a_small_copy_does_not_wait_for_a_snapshots():
    live, buffers = state(), HostBuffers()
    for _ in range(2):  # the first loads the kernels
        torch.cuda.synchronize()
        buffers.fill(live, staged=True)
        live["0"][:8].cpu()
        overtook = not any(event.query() for event in buffers._copies.values())
    assert overtook
