"""Plain ``fit`` on symmetric objects, and its whitening on what a camera sees."""

import pytest
import torch
from part_frames import BRACKET, GEAR, NUT, drawn, lights, pose, with_rail
from simulated_devices import TF32

import affinet as an
from affinet.canonical import Whitening
from affinet.geometry.matrices import rotation
from affinet.geometry.poses import reduce_by_symmetry, rotation_degrees
from affinet.objects.training.survey import symmetry_of

pytestmark = pytest.mark.filterwarnings("ignore:This model is")
TRUTH = pose(40, 1, (80, 85))
FRAMES = {
    "gradient": drawn((BRACKET, TRUTH)) * lights()["gradient"],
    "vignette": drawn((BRACKET, TRUTH)) * lights()["vignette"],
    "rail": with_rail(drawn((BRACKET, TRUTH))),
    "rail in uneven light": with_rail(drawn((BRACKET, TRUTH))) * lights()["gradient"],
    "next part": drawn((BRACKET, TRUTH), (GEAR, pose(0, 1, (199, 50)))),
}


@pytest.mark.parametrize("scene", FRAMES)
def test_whitening_sees_the_part_alone(scene):
    def centre(frame, clears):
        return Whitening(clears=clears)(frame[None], (28, 28)).centre

    expected = centre(drawn((BRACKET, TRUTH)), False)
    assert (centre(FRAMES[scene], True) - expected).norm() < 0.8
    assert (centre(FRAMES[scene], False) - expected).norm() > 1.5


@pytest.mark.parametrize("scene", FRAMES)
def test_tf32_does_not_move_the_centre(scene):
    whitening, frame = Whitening(clears=True), FRAMES[scene][None]
    with TF32():
        centre = whitening(frame, (28, 28)).centre
    assert (centre - whitening(frame, (28, 28)).centre).norm() < 0.02


def test_an_object_that_reaches_the_edge_is_kept():
    frame = drawn((GEAR, pose(0, 2.3)))[None]
    frame[..., 70:80, 95:105] = 0.9  # An island in its hole.
    seen = [Whitening(clears=clears)(frame, (28, 28)).image for clears in (True, False)]
    torch.testing.assert_close(*seen, atol=0.02, rtol=0)


def test_fit_takes_unevenly_lit_images_for_objects_and_saves_that(tmp_path):
    images = torch.stack([FRAMES["vignette"], FRAMES["rail in uneven light"]] * 2)
    an.fit(images, steps=1, batch_size=4, quiet=True).save(tmp_path / "a.safetensors")
    assert an.load(tmp_path / "a.safetensors").centring.clears


@pytest.mark.parametrize(("shape", "order"), [(NUT, 6), (BRACKET, 1), (GEAR[:2], 10)])
def test_a_symmetry_is_seen(shape, order):
    assert symmetry_of([drawn((shape, pose(13, 1.5)))], isolated=True) == order


def test_the_least_turn_with_and_without_a_mirror():
    poses = rotation(torch.tensor([137.0, -100]).deg2rad())
    poses[1, 0] *= -1
    assert rotation_degrees(reduce_by_symmetry(poses, 6)).tolist() == pytest.approx(
        [17, 20], abs=1e-3
    )


def test_a_nut_is_said_to_be_symmetric_and_is_then_scored_modulo_its_symmetry(tmp_path):
    nuts = torch.stack([drawn((NUT, pose(0, 1.5 + 0.01 * i)))[..., 25:175] for i in range(20)])
    options = {"group": "rotation", "batch_size": 16, "working_size": 20, "quiet": True}
    with pytest.warns(UserWarning, match=r"rotation of 60°.*--symmetry 6"):
        an.fit(nuts, steps=2, **options)
    an.fit(nuts, steps=100, symmetry=6, **options).save(tmp_path / "nut.safetensors")
    canon = an.load(tmp_path / "nut.safetensors")
    assert canon.card["chance"]["within_15_degrees"] == pytest.approx(0.5, abs=0.01)
    assert canon.card["scores"]["median_degrees"] < 3
    found = canon.estimate(drawn((NUT, pose(137, 1.5))))
    assert found.angle.item() == pytest.approx(17, abs=4)
    report = an.evaluate(canon, nuts, quiet=True)
    assert report.trials["angle_error"].max() < 6
    assert report.chance == pytest.approx(0.5, abs=0.01)
