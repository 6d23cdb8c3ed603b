"""Graphs that are recorded on some images must hold for others."""

import io

import pytest
import torch
from moment_canonicalizer import moment_canonicalizer, posed
from torch import nn
from torch.testing import assert_close

import affinet as an

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")


def reloaded(traced):
    file = io.BytesIO()
    torch.jit.save(traced, file)
    file.seek(0)
    return torch.jit.load(file)


def other_images():
    """More of them, of which one must be shrunk, one is blank and one is not finite."""
    images = posed((5.0, 80.0, -170.0, 0.0, 0.0), scale=1.5)[0]
    images[3], images[4] = 0.3, torch.nan
    return images


def test_a_traced_canonicalizer_gives_the_fields_of_a_view():
    canon = moment_canonicalizer(limits=an.Limits(angle=120))
    traced = reloaded(torch.jit.trace(canon, posed((10.0, 40.0), scale=0.5)[0]))
    view = canon(other_images())
    facts = (view.confidence, view.valid, view.angle, view.changed)
    assert view.changed.tolist() == [True, True, False, False, False]
    expected = (view.image, view.transform.matrix, *facts)
    assert_close(tuple(traced(other_images())), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("output", ["invariant", "equivariant"])
@pytest.mark.parametrize("poses", [1, 2])
def test_a_traced_wrapper_holds_for_other_images(output, poses):
    options = {"mean": 0.5, "poses": poses, "whole": poses == 2}
    robust = an.Canonicalized(
        moment_canonicalizer(), nn.Conv2d(3, 2, 2, 2), None, output, **options
    )
    traced = reloaded(torch.jit.trace(robust.eval(), posed((10.0, 40.0), scale=0.5)[0]))
    assert_close(traced(other_images()), robust(other_images()), atol=1e-3, rtol=0)


def test_a_trace_on_wide_images_holds_for_tall_ones():
    canon = moment_canonicalizer(limits=an.Limits(angle=45))
    canon.centring, tall = an.canonical.CentreCrop(16, 1), other_images().mT[:, :, 3:]
    image, matrix, *_ = torch.jit.trace(canon, posed()[0])(tall)
    view = canon(tall)
    assert set(view.reason) > {None, an.Reason.PAST_LIMIT}
    assert_close((image, matrix), (view.image, view.transform.matrix), atol=1e-3, rtol=0)


def test_the_shipped_digits_are_traced(digits):
    robust = an.Canonicalized(an.load("digits"), an.load("digits-classifier"))
    traced, others = torch.jit.trace(robust, digits[:2], check_trace=False), digits[2:9].mT.flip(2)
    assert_close(traced(others), robust(others), atol=1e-2, rtol=0)


def test_a_wrapper_compiles_to_one_graph():
    robust = an.Canonicalized(moment_canonicalizer(), nn.Conv2d(1, 2, 2), mean=0.5, whole=True)
    images = posed()[0]
    compiled = torch.compile(robust, backend="eager", fullgraph=True)
    assert_close(compiled(images), robust(images), atol=1e-4, rtol=0)
