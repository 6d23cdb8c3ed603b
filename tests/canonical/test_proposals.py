"""What the base class makes of any family's proposals, good or bad."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from own_family import LongAxis
from torch.testing import assert_close

import affinet as an
from affinet.canonical import Proposal

IMAGES = torch.rand(2, 1, 12, 16, generator=torch.Generator().manual_seed(0))
EYES, SURE = torch.eye(3).repeat(2, 1, 1), torch.ones(2)


class Fixed(an.BaseCanonicalizer):
    def __init__(self, answer, size=None):
        super().__init__(size=size)
        self.answer = answer

    def propose(self, images, count):
        return self.answer


def test_the_view_shows_the_proposed_region():
    region = torch.tensor([[1.5, 2.5], [9.5, 2.5], [9.5, 6.5], [1.5, 6.5]])
    canon = Fixed([Proposal(EYES, SURE, region)])
    assert_close(canon(IMAGES).image, IMAGES[..., 3:7, 2:10], atol=1e-5, rtol=0)
    assert_close(canon(IMAGES, (2, 4)).image.mean(), IMAGES[..., 3:7, 2:10].mean())


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_singular_or_non_finite_matrix_leaves_its_image_alone(value):
    matrix = EYES.clone()
    matrix[1, 0, 0] = value
    view = Fixed([Proposal(matrix, SURE)])(IMAGES)
    assert view.reason == [None, an.Reason.DEGENERATE]
    assert (view.confidence.tolist(), view.angle.tolist()) == ([1, 0], [0, 0])
    assert_close(view.image, IMAGES, atol=1e-5, rtol=0)


def test_poses_that_a_family_lacks_have_no_confidence():
    views = Fixed([Proposal(EYES, SURE)]).views(IMAGES, 3)
    assert [view.confidence[0].item() for view in views] == [1, 0, 0]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Proposal(EYES, SURE), "must return a list"),
        ([EYES], "list of Proposal"),
        ([Proposal(EYES[:, :2, :2], SURE)], r"matrix must have shape \(2, 3, 3\)"),
        ([Proposal(EYES, SURE[:1])], r"confidence must have shape \(2,\)"),
    ],
)
def test_a_malformed_proposal_is_named(answer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Fixed(answer)(IMAGES)


def test_an_estimate_is_a_dataclass_that_keeps_its_reasons():
    estimate = LongAxis().estimate(torch.zeros(8, 8))
    assert dataclasses.replace(estimate, size=(4, 4)).reason == [an.Reason.BLANK]


def test_a_family_declares_options_of_its_own():
    with pytest.raises(ValueError, match="threshold must be from 0 to 1, got 2"):
        LongAxis(threshold=2)


STRAIGHTENING = {
    "function": "import affinet; assert affinet.straighten(page, out, model='text')[0].confidence",
    "command": """
from affinet.cli.main import app
assert not app(['straighten', page, '-m', 'text', '-o', out], standalone_mode=False)
""",
    "plugin": """
import pathlib, shutil
from affinet.ocrmypdf import _Engine
image = pathlib.Path(shutil.copy(page, out))
assert _Engine.get_orientation(image, None).confidence and _Engine.get_deskew(image, None) == 0
""",
}


def test_straightening_a_page_imports_no_other_family(tmp_path):
    pytest.importorskip("ocrmypdf")
    check = """
others = set(sys.modules) & set(['affinet.objects', 'affinet.parts', 'affinet.photos'])
assert not others, ({name!r}, others)
"""
    steps = [code + check.format(name=name) for name, code in STRAIGHTENING.items()]
    script = "\n".join(["import sys; page, out = sys.argv[1:]", *steps])
    page = Path(__file__).parents[1] / "released" / "page.png"
    done = subprocess.run(
        [sys.executable, "-c", script, page, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
