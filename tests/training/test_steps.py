import pytest
import torch

import affinet as an
from affinet.canonical import CentreCrop, Whitening
from affinet.data.source import ImageSource
from affinet.geometry.matrices import rotation
from affinet.models import PoseField, PoseNet
from affinet.objects.training.examples import pose_images, safe_window
from affinet.objects.training.task import PoseTask
from affinet.training.bank import ImageBank
from affinet.training.loop import take_step
from affinet.training.losses import mixture_loss


@pytest.mark.parametrize(
    ("step", "extent"), [(Whitening(8), 1.0), (CentreCrop(8, 1, window=0.6), None)]
)
def test_a_step_reads_nothing_back_from_the_device(step, extent, digits):
    # Meta tensors have no values, so any look at one raises, and so does a stray CPU tensor.
    device = torch.device("meta")
    canon = an.Canonicalizer(PoseNet(1, widths=[2], depths=[1], centres=True), step).to(device)
    bank = ImageBank(ImageSource(digits), range(4), lambda image: image, device)
    task = PoseTask(canon, bank, bank, 1.0, extent, 0.02, {})
    assert take_step(task, torch.optim.SGD(canon.parameters()), torch.arange(4)).is_meta


def test_no_border_enters_the_window():
    ranges, group = an.PoseRanges(shear=20, shift=0.03), an.Group("affine")
    framed = torch.ones(2000, 1, 40, 40)
    framed[..., 1:-1, 1:-1] = 0
    images = pose_images(framed, ranges, group).images.amax((0, 1))
    offsets = torch.arange(40) - 19.5
    radii = (offsets**2 + offsets[:, None] ** 2).sqrt()
    radius = 20 * safe_window(ranges, group)
    assert not images[radii < radius - 1.5].any()
    assert images[radii < radius + 4].any()


def test_the_loss_prefers_two_sharp_votes_to_their_mean():
    truth = rotation(torch.tensor([0.0, torch.pi]))
    both = PoseField(truth[None].expand(2, 2, 2, 2))
    mean = PoseField(torch.zeros(2, 1, 2, 2))
    centre = torch.zeros(2, 2)
    assert mixture_loss(both, truth, centre, 1) < 0.2 < 1 < mixture_loss(mean, truth, centre, 1)
