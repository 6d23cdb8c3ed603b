import mmap

import pytest
import torch

from affinet.kernels import recycling
from affinet.models import InvarPDENet

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="needs MADV_FREE")


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(recycling, "_LEAST_BYTES", 1)
    monkeypatch.setattr(recycling, "_idle", recycling.deque())
    return recycling._idle


def test_memory_is_used_again_only_once_its_last_view_is_gone(idle):
    x = torch.empty(2, 3, 4, 5)
    first = recycling.recycled_image(x, 7)
    assert first.is_contiguous(memory_format=torch.channels_last)
    address, view = first.data_ptr(), first[1].detach()
    del first
    second = recycling.recycled_image(x, 7)
    assert second.data_ptr() != address
    del view
    assert len(idle) == 1
    assert recycling.recycled_image(x, 7).data_ptr() == address


def test_changing_shapes_do_not_pile_up(idle):
    for channels in [*range(1, 30), *range(30, 0, -1)]:
        recycling.recycled_image(torch.empty(1, 1, 8, 8), channels)
        assert sum(map(len, idle)) <= 4 * 64 * 30


def test_overlapping_passes_keep_their_own_activations(idle):
    net, batches = InvarPDENet(3, steps=3), torch.randn(2, 2, 3, 6, 5).requires_grad_()
    apart = sum(torch.autograd.grad(net(x).square().sum(), batches)[0] for x in batches)
    assert idle
    together = torch.autograd.grad(sum(net(x).square().sum() for x in batches), batches)[0]
    assert torch.equal(together, apart)
