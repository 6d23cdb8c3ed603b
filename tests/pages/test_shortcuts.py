"""What makes the search quick must not change what it finds."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

import affinet as an
from affinet.models.pose_field import PoseField
from affinet.pages import regions, search
from affinet.pages.pyramid import as_float, cell_means, grey_of
from affinet.pages.remembering import Remembering
from affinet.pages.rendering.pages import render_page


@pytest.mark.parametrize("layout", ["grey", "interleaved", "planar"])
def test_bytes_give_the_pose_that_floats_do(layout):
    page = render_page("prose", 100, inches=(4, 3)).image.convert("L")
    page = page.rotate(117, Image.Resampling.BICUBIC, expand=True, fillcolor=240)
    tint = [1] if layout == "grey" else [1, 0.9, 0.6]
    image = torch.from_numpy((np.asarray(page)[..., None] * tint).astype(np.uint8)).permute(2, 0, 1)
    image = image.contiguous() if layout == "planar" else image
    canon = an.load("text")
    found, wanted = canon(image), canon(image / 255)
    assert float(found.angle) == pytest.approx(117, abs=0.3)
    torch.testing.assert_close(found.angle, wanted.angle, atol=0.01, rtol=0)
    torch.testing.assert_close(found.image, wanted.image, atol=0.02, rtol=0)


def test_mirrored_tiles_are_skipped_only_where_they_change_nothing(monkeypatch):
    page = render_page("prose", 100, inches=(5, 4)).image.convert("L").rotate(180)
    canon, looks, significance = an.load("text"), [], regions._significance
    monkeypatch.setattr(search, "_PLAIN", 2)  # So that the regions vote.
    monkeypatch.setattr(regions, "_significance", lambda *x: looks.append(x) or significance(*x))
    quick = canon.estimate(page)
    assert not looks
    monkeypatch.setattr(regions, "_CERTAIN", 2)
    full = canon.estimate(page)
    assert abs(float(quick.angle)) == pytest.approx(180, abs=0.3)
    assert quick.angle == full.angle
    torch.testing.assert_close(quick.up_confidence, full.up_confidence, atol=1e-4, rtol=0)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_pyramid_of_bytes_is_that_of_their_floats(channels):
    image = torch.randint(256, (channels, 203, 151), generator=torch.Generator().manual_seed(0))
    wanted = image.float().mean(0) / 255
    for level in an.load("text").centring.pyramid(grey_of(image.byte())):
        torch.testing.assert_close(as_float(level), wanted)
        wanted = avg_pool2d(wanted[None], 2)[0]


@pytest.mark.parametrize("cell", [1, 4, 24, 200])
def test_cells_are_averaged_across_strips(cell):
    planes = torch.rand(2, 149, 203, generator=torch.Generator().manual_seed(0))
    found = cell_means(lambda rows: planes[:, rows].numpy(), 149, cell)
    torch.testing.assert_close(found, avg_pool2d(planes, cell, ceil_mode=True))


def test_no_tile_is_read_twice():
    tiles, seen = torch.arange(100.0).view(100, 1, 1, 1), []

    def network(batch):
        seen.extend(batch.flatten().tolist())
        return PoseField(2 * batch)

    remembering = Remembering(network)
    for chosen in tiles[:70], tiles[[99, 3, 99, 80]], tiles.flip(0):
        assert torch.equal(remembering(chosen).poses, 2 * chosen)
    assert sorted(seen) == list(range(100))
