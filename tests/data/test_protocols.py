import gzip

import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import affine

import affinet as an
from affinet.data.idx import read_idx, read_mnist
from affinet.data.protocols import WIDE, warp_digits
from affinet.geometry.poses import pose_matrix
from affinet.geometry.warp import between, centre_of, warp


def centroids(images):
    ys, xs = (torch.arange(n) - (n - 1) / 2 for n in images.shape[2:])
    moments = [(images * xs).sum((1, 2, 3)), (images * ys[:, None]).sum((1, 2, 3))]
    return torch.stack(moments, 1) / images.sum((1, 2, 3))[:, None]


def test_poses_are_torchvisions(digits):
    linear = pose_matrix(*torch.tensor([37.0, 1.1, 9.0, -7.0]))[None]
    middle = centre_of((28, 28), linear)
    ours = warp(digits[:1], between(linear, middle, middle), (28, 28), antialias=False)
    theirs = affine(digits[:1], 37, [0, 0], 1.1, [9, -7], InterpolationMode.BILINEAR)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_centroid_tells_the_angle_only_if_the_ink_is_not_centred_first(digits):
    def share_guessed(images, linear):
        return ((linear.sum(2) * centroids(images)).sum(1) > 0).float().mean()

    images, matrix = warp_digits(digits * 255)
    linear = matrix[:, :2, :2]
    published = between(linear, centre_of((28, 28), linear), centre_of((56, 56), linear))
    assert share_guessed(warp(digits, published, (56, 56)), linear) > 0.95
    assert 0.42 < share_guessed(images, linear) < 0.58


def test_both_resamplers_apply_the_same_warp_and_keep_the_ink(digits):
    (ours, matrix), (pillows, _) = (
        warp_digits(digits[:20] * 255, WIDE, torch.Generator().manual_seed(1), pillow=pillow)
        for pillow in (False, True)
    )
    torch.testing.assert_close(centroids(ours), centroids(pillows), atol=0.3, rtol=0)
    expected = digits[:20].sum((1, 2, 3)) * torch.linalg.det(matrix)
    torch.testing.assert_close(ours.sum((1, 2, 3)), expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("group", an.GROUPS, ids=str)
def test_sampled_poses_lie_in_their_group_and_ranges(group):
    ranges = an.PoseRanges(angle=40, scale=(0.7, 1.5), shear=25)
    poses = ranges.sample(300, group)
    least, most = ranges.stretch_limits(group)
    stretches = torch.linalg.svdvals(poses)
    torch.testing.assert_close(group.project(poses), poses)
    assert least - 1e-5 <= stretches.min() <= stretches.max() <= most + 1e-5
    assert an.Limits(zoom=1.5, shear=45).allow(poses).all()
    assert not an.Limits(angle=1, zoom=1, shear=1).allow(poses).all()


def test_broken_idx_files_are_named(tmp_path):
    whole = gzip.compress(b"\0\0\x08\x01\0\0\0\x03abc")
    for content, message in ((whole[:-9], "cut short"), (b"plain text", "not an IDX")):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            read_idx(tmp_path / "file")
    with pytest.raises(FileNotFoundError, match="t10k-images"):
        read_mnist(tmp_path, "test")
