import io

import pytest
import torch
from torch import nn

from affinet.testing import equivariance_error, plot_error, plot_features, warp_matrix

pytest.importorskip("matplotlib")


def test_the_error_plot_shows_the_measure_under_names_kept_as_text():
    blur = nn.AvgPool2d((1, 7), 1, (0, 3))
    figure = plot_error({r"_$\oops$": blur}, in_type=1, fineness=0.25)
    figure.savefig(io.BytesIO(), dpi=30)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"_$\oops$"]
    angles, errors = figure.axes[0].get_lines()[0].get_data()
    expected = equivariance_error(blur, warp_matrix(angle=angles[6]), in_type=1, fineness=0.25)
    assert errors[6] == pytest.approx(100 * expected)


def test_vectors_are_drawn_as_arrows_that_turn_with_the_image():
    image = torch.zeros(1, 3, 9, 9)
    image[0, 1, 4, 4] = 1
    kind = "1 scalar + 1 vector"
    figure = plot_features(
        nn.Identity(), warp_matrix(angle=90), images=image, in_type=kind, out_type=kind
    )
    assert [panel.get_title() for panel in figure.axes[:3]] == ["input", "scalar", "vector"]
    upright, turned = (figure.axes[index].collections[0] for index in (2, 5))
    assert (upright.U.max(), upright.V.max()) == pytest.approx((1, 0))
    assert (turned.U.max(), turned.V.max()) == pytest.approx((0, 1))
