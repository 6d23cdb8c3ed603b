from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from scipy.ndimage import zoom
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomAffine
from torchvision.transforms.functional import affine, pil_to_tensor, to_pil_image

from affinet.data import sample
from affinet.data.protocols import pillow_bicubic
from affinet.geometry.poses import pose_matrix, rotation_degrees
from affinet.geometry.warp import between, centre_of
from affinet.reproduce.data.affnist import centred_digits, look_alike, read_affnist
from affinet.reproduce.data.scaled import rotation_scale_set, scale_set, shrink
from affinet.reproduce.data.warps import PUBLISHED, random_affine

SAMPLES = Path(sample.__file__).parent / "samples"
BYTES, LABELS = sample.sample_digits()


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", PUBLISHED)
def test_random_affine_is_torchvisions_pixel_for_pixel(digits, name):
    ranges, images = PUBLISHED[name], digits[:40]
    ours, linear = random_affine(images, ranges, seeded())
    angle, zoom, shear_x, shear_y = 2 * torch.rand(5, 40, generator=seeded())[:4] - 1
    low, high = ranges.scale
    drawn = [
        angle * ranges.angle,
        low + (high - low) * (zoom + 1) / 2,
        shear_x * ranges.shear,
        shear_y * ranges.shear,
    ]
    theirs = [
        affine(image, a, [0, 0], s, [p, q], InterpolationMode.NEAREST)
        for image, (a, s, p, q) in zip(images, torch.stack(drawn, 1).tolist(), strict=True)
    ]
    torch.testing.assert_close(linear, pose_matrix(*drawn))
    # A point within rounding of the edge between two pixels may read either.
    assert (ours != torch.stack(theirs)).sum() <= 2
    assert (ours != images).float().mean() > 0.05


def test_poses_are_distributed_as_random_affines():
    ranges = ([-180, 180], None, [0.8, 1.2], [-10, 10, -10, 10], [28, 28])
    drawn = (RandomAffine.get_params(*ranges) for _ in range(2000))
    theirs = pose_matrix(*torch.tensor([(a, s, p, q) for a, _, s, (p, q) in drawn]).T)

    def least_p_value(name):
        def measures(m):
            gram = m.mT @ m
            return (
                rotation_degrees(m),
                torch.linalg.det(m),
                gram[:, 0, 1],
                gram[:, 0, 0] / gram[:, 1, 1],
            )

        ours = PUBLISHED[name].sample(2000, generator=seeded(1))
        pairs = zip(measures(ours), measures(theirs), strict=True)
        return min(ks_2samp(a, b, method="asymp").pvalue for a, b in pairs)

    assert least_p_value("gl2") > 0.01
    assert least_p_value("rs") < 1e-6


def test_random_affine_refuses_bytes_and_takes_an_empty_batch(digits):
    with pytest.raises(ValueError, match="must be float"):
        random_affine(BYTES, PUBLISHED["rs"])
    assert random_affine(digits[:0], PUBLISHED["rs"])[0].shape == (0, 1, 28, 28)


def test_the_bicubic_warp_is_torchvisions_on_pictures():
    linear = pose_matrix(*torch.tensor([113.0, 0.55, 0, 0], dtype=torch.float64))[None]
    middle = centre_of((28, 28), linear)
    ours = pillow_bicubic(BYTES[:1], between(linear, middle, middle), 28)
    theirs = affine(to_pil_image(BYTES[0]), 113, [0, 0], 0.55, [0, 0], InterpolationMode.BICUBIC)
    torch.testing.assert_close(ours[0], pil_to_tensor(theirs), atol=1, rtol=0)


def test_shrinking_aligns_corners_and_rounds_the_offset_down():
    ramp = (9 * torch.arange(28)).byte().expand(2, 1, 28, 28)
    small, same = shrink(ramp, torch.tensor([9, 28]))
    expected = torch.zeros(28, 28)
    expected[9:18, 9:18] = torch.linspace(0, 243, 9)
    torch.testing.assert_close(small[0].float(), expected, atol=0.5, rtol=0)
    assert same.equal(ramp[0])


@pytest.mark.parametrize(("make", "side"), [(scale_set, 28), (rotation_scale_set, 56)])
def test_sets_are_seeded_and_smaller_ones_are_prefixes(make, side, monkeypatch):
    for name in ("SCALE_SIZES", "ROTATION_SCALE_SIZES"):
        monkeypatch.setattr(f"affinet.reproduce.data.scaled.{name}", (100, 50, 300))
    whole, small = (make(SAMPLES, 0, sizes=sizes) for sizes in ((100, 50, 300), (7, 0, 9)))
    assert [split[0].shape for split in whole] == [(n, 1, side, side) for n in (100, 50, 300)]
    for fewer in (small, make(SAMPLES, 0, sizes=(1, 8, 1))):
        for (images, labels), (all_images, all_labels) in zip(fewer, whole, strict=True):
            assert images.equal(all_images[: len(images)])
            assert labels.equal(all_labels[: len(labels)])
    assert not make(SAMPLES, 1, sizes=(7, 0, 9)).train[0].equal(small.train[0])
    with pytest.raises(ValueError, match=r"need 501 images, but .* has 500"):
        make(SAMPLES, 0, sizes=(1, 0, 500))


def test_splits_share_no_image_and_keep_their_labels():
    label_of = {x.numpy().tobytes(): int(y) for x, y in zip(BYTES, LABELS, strict=True)}
    splits = scale_set(SAMPLES, 3, smallest=1.0, sizes=(150, 50, 300))
    images, labels = (torch.cat(parts) for parts in zip(*splits, strict=True))
    assert {x.numpy().tobytes(): int(y) for x, y in zip(images, labels, strict=True)} == label_of


def test_the_turned_set_is_stratified_shrunk_and_enlarged_by_repeating():
    small, large = (rotation_scale_set(SAMPLES, 0, (100, 0, 400), big) for big in (False, True))
    assert (small.train[1].bincount() - LABELS.bincount() / 5).abs().max() < 2
    assert large.train[0].equal(small.train[0].repeat_interleave(2, 2).repeat_interleave(2, 3))
    # The mean of the squared zoom, over U[0.3, 1].
    ink = small.test[0].float().mean() / BYTES.float().mean()
    assert ink.item() == pytest.approx(0.463, abs=0.04)


def test_warping_last_gives_the_same_digits_in_the_same_poses_with_more_detail():
    first, last = (
        rotation_scale_set(SAMPLES, 0, (100, 0, 0), warp_last=order).train
        for order in (False, True)
    )
    assert first[1].equal(last[1])
    coarse, fine = first[0] / 255, last[0] / 255
    halved = [torch.nn.functional.avg_pool2d(x, 2).flatten(1) for x in (coarse, fine)]
    assert torch.cosine_similarity(*halved).min() > 0.85
    assert coarse[..., ::2].equal(coarse[..., 1::2])
    assert not fine[..., ::2].equal(fine[..., 1::2])


@pytest.mark.parametrize("side", [8, 13, 21, 27])
def test_shrinking_is_scipys_linear_zoom_as_in_the_published_generator(side):
    start = (28 - side) // 2
    ours = shrink(BYTES[:1], torch.tensor([side]))[0, 0, start : start + side, start : start + side]
    theirs = zoom(BYTES[0, 0].double().numpy(), side / 28, order=1)
    np.testing.assert_allclose(ours, theirs, atol=0.501)


def test_the_turned_set_is_distributed_as_random_affine_makes_it():
    ours = rotation_scale_set(SAMPLES, 0, (500, 0, 0), enlarge=False).train[0] / 255

    def least_p_value(degrees, smallest):
        warp = RandomAffine(degrees, scale=(smallest, 1), interpolation=InterpolationMode.BICUBIC)
        theirs = torch.stack([pil_to_tensor(warp(to_pil_image(x))) for x in BYTES]) / 255

        def measures(images):
            """The ink, and how much of it lies above the middle and in the middle columns."""
            ink = images.sum((1, 2, 3))
            parts = images[:, :, :14], images[..., 12:16]
            return ink, *(part.sum((1, 2, 3)) / ink for part in parts)

        pairs = zip(measures(ours), measures(theirs), strict=True)
        return min(ks_2samp(a, b, method="asymp").pvalue for a, b in pairs)

    assert least_p_value(180, 0.3) > 0.01
    assert max(least_p_value(0, 0.3), least_p_value(180, 0.7)) < 1e-6


def test_only_rs_mnist_as_published_has_the_authors_deviation():
    folder = Path(__file__).parents[3] / "shared" / "data" / "mnist"
    if not folder.exists():
        pytest.skip("needs the whole of MNIST")

    def moments(warp_last):
        images = rotation_scale_set(folder, 0, (5000, 0, 0), warp_last=warp_last).train[0] / 255
        return images.mean().item(), images.std().item()

    as_published, enlarged_first = moments(False), moments(True)
    assert as_published == pytest.approx((0.0607, 0.2161), abs=1e-3)
    # The page of results quotes these.
    assert as_published == pytest.approx((0.0610, 0.2161), abs=1e-4)
    assert enlarged_first == pytest.approx((0.0605, 0.2068), abs=1e-4)


def test_the_look_alike_roams_the_canvas_and_loses_no_ink():
    square = torch.zeros(300, 1, 28, 28, dtype=torch.uint8)
    square[:, :, 4:24, 4:24] = 255
    warped = look_alike(square, seeded())
    _, _, tall, wide, *_ = (0.8 + 0.4 * torch.rand(300, 6, generator=seeded())).T
    torch.testing.assert_close(warped.sum((1, 2, 3)) / 255, 400 * tall * wide, rtol=0.01, atol=0)
    for edge in (warped[..., 0], warped[..., -1], warped[..., 0, :], warped[..., -1, :]):
        assert 0.03 < (edge.amax((1, 2)) > 0).float().mean() < 0.2
    assert look_alike(square, seeded()).equal(warped)


def test_the_look_alike_takes_blank_full_and_no_images_but_not_floats(digits):
    odd = torch.stack([torch.zeros_like(BYTES[0]), torch.full_like(BYTES[0], 255)]).repeat(
        20, 1, 1, 1
    )
    assert look_alike(odd).amax((1, 2, 3)).tolist() == [0, 255] * 20
    assert look_alike(BYTES[:0]).shape == (0, 1, 40, 40)
    with pytest.raises(ValueError, match="must be uint8"):
        look_alike(digits)


def write_mat(path, rows):
    columns = centred_digits(BYTES[rows]).flatten(1).T.numpy()
    labels = LABELS[None, rows].numpy().astype(np.uint8)
    savemat(path, {"affNISTdata": {"image": columns, "label_int": labels}})


def test_affnist_is_read_from_a_file_or_from_batches_in_order(tmp_path):
    for number, rows in ((1, slice(3)), (2, slice(3, 4)), (10, slice(4, 6))):
        write_mat(tmp_path / f"{number}.mat", rows)
    images, labels = read_affnist(tmp_path)
    assert images[:, :, 6:34, 6:34].equal(BYTES[:6])
    assert labels.equal(LABELS[:6])
    assert read_affnist(tmp_path / "2.mat")[0].equal(images[3:4])


def test_wrong_affnist_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.mat files"):
        read_affnist(tmp_path)
    write_mat(tmp_path / "test.mat", slice(3))
    savemat(tmp_path / "other.mat", {"x": 1})
    (tmp_path / "short.mat").write_bytes((tmp_path / "test.mat").read_bytes()[:900])
    (tmp_path / "empty.mat").touch()
    for name in ("other.mat", "short.mat", "empty.mat"):
        with pytest.raises(ValueError, match=f"{name} is not a whole MATLAB file"):
            read_affnist(tmp_path / name)
    with pytest.raises(ValueError, match="batches of one set"):
        read_affnist(tmp_path)


def test_digits_in_the_real_layout_come_out_upright():
    path = Path(__file__).parents[3] / "shared" / "data" / "affnist-layout" / "ten-digits.mat"
    if not path.exists():
        pytest.skip("needs a file in affNIST's real layout")
    images, labels = read_affnist(path)
    assert labels.tolist() == [9, 1, 4, 3, 2, 7, 0, 8, 6, 9]
    one = images[1, 0] > 128
    assert one.any(1).sum() > 3 * one.any(0).sum()
