import copy
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from part_frames import BRACKET, GEAR, NUT, drawn, lights, misplacement, pose, with_rail
from PIL import Image
from simulated_devices import TF32

import affinet as an
from affinet.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:This model will miss")


def fitted(shape, steps=120, **options):
    return an.fit_reference(drawn((shape, pose())), steps=steps, quiet=True, **options)


def saved(frame, path):
    Image.fromarray((255 * frame[0]).round().byte().numpy()).save(path)
    return str(path)


@pytest.fixture(scope="module")
def bracket():
    return fitted(BRACKET, 250)  # Fewer steps find one of two parts only with some seeds.


@pytest.mark.parametrize("light", lights())
@pytest.mark.parametrize("truth", [pose(37, 0.85, (50, 95)), pose(-151, 1.2, (140, 70))])
def test_a_part_is_found_anywhere_in_any_light_beside_a_rail(bracket, light, truth):
    found = bracket.estimate(with_rail(drawn((BRACKET, truth))) * lights()[light])
    assert misplacement(found.matrix[0], truth) < 0.4
    assert found.confidence > 0.9


def test_the_pose_comes_from_the_trained_network():
    untrained, truth = fitted(BRACKET, steps=1), pose(-151, 1.2, (140, 70))
    assert not untrained.card["worth_using"]
    assert untrained.estimate(drawn((BRACKET, truth))).reason == [an.Reason.UNSURE]


def test_the_view_is_the_reference_and_a_defect_shows_in_the_difference(bracket):
    chipped = (*BRACKET, [(-20, -15), (-14, -15), (-14, -9), (-20, -9)])
    view = bracket(drawn((chipped, pose(110, 1.1, (70, 80)))))
    assert view.angle.item() == pytest.approx(110, abs=0.3)
    ys, xs = ((view.image[0] - drawn((BRACKET, pose()))).abs()[0] > 0.2).nonzero().T
    assert len(xs) > 20
    assert (xs - 82.5).abs().max() < 5
    assert (ys - 62.5).abs().max() < 5


def test_a_belt_on_the_other_side_of_the_parts_brightness():
    # A dim part, so that many of the training scenes have a lighter belt.
    reference = drawn((BRACKET, pose()), belt=35, colour=90)
    # The mask that is found is a little wide, which hides a third of so small a part's outline.
    canon = an.fit_reference(reference, mask=reference > 0.25, steps=150, quiet=True)
    truth = pose(60, 1, (90, 70))
    found = canon.estimate(drawn((BRACKET, truth), belt=210, colour=90))
    assert found.changed
    assert misplacement(found.matrix[0], truth) < 0.4


def test_tf32_does_not_move_a_part_that_lies_far_from_the_origin(bracket):
    truth = pose(37, 1.1, (100, 70))
    frame = torch.nn.functional.pad(drawn((BRACKET, truth)), [2100, 0, 0, 0], "replicate")
    truth[0, 2] += 2100
    rebuilt = copy.deepcopy(bracket)  # It works out the reference's patches again.
    with TF32():
        found = rebuilt.estimate(frame.expand(3, -1, -1))
    exact = misplacement(bracket.estimate(frame).matrix[0], truth)
    assert exact < 0.4
    assert misplacement(found.matrix[0], truth) == pytest.approx(exact, abs=0.02)


def test_an_empty_belt_a_wrong_part_and_a_hidden_one_are_left_alone(bracket):
    hidden = drawn((BRACKET, pose(20)))
    hidden[..., 85:] = 0.7
    frames = [with_rail(drawn()) + 0.01 * torch.randn(1, 150, 200), drawn((GEAR, pose())), hidden]
    assert bracket.estimate(frames).reason == [an.Reason.UNSURE] * 3


def test_views_gives_each_part_once(bracket):
    truths = pose(37, 1, (50, 55)), pose(-100, 1, (145, 95))
    frame = drawn(*[(BRACKET, truth) for truth in truths])
    *both, third = bracket.views(frame, 3)
    misses = np.array([[misplacement(v.transform.matrix[0], t) for t in truths] for v in both])
    assert (misses.min(0) < 0.4).all()
    assert not third.changed


def test_a_gears_teeth_are_told_apart_by_its_one_hole():
    gear = fitted(GEAR, group="rotation")
    assert gear.card["symmetry"] == 1
    for angle in range(5, 360, 47):
        truth = pose(angle, 1, (80, 70))
        matrix = gear.estimate(drawn((GEAR, truth))).matrix[0]
        assert misplacement(matrix, truth) < 0.4
        assert matrix.det() == pytest.approx(1, abs=1e-5)


def test_shear_is_undone_by_the_affine_group_alone(bracket):
    affine, truth = fitted(BRACKET, 250, group="affine"), pose(70, 0.9, (110, 80), shear=25)
    frame = drawn((BRACKET, truth))
    assert misplacement(affine.estimate(frame).matrix[0], truth) < 0.5
    assert bracket.estimate(frame).confidence < 0.9


def test_a_symmetric_part_is_noticed_and_gets_the_smallest_turn_once_that_is_declared():
    with pytest.warns(UserWarning, match=r"60°.*--symmetry 6"):
        nut = fitted(NUT)
    frame = drawn((NUT, pose(137, 1.1, (120, 60))))
    assert 0.5 < nut.estimate(frame).confidence < 0.9
    nut.symmetry = 6
    found = nut.estimate(frame)
    assert misplacement(found.matrix[0], pose(17, 1.1, (120, 60))) < 0.4
    assert found.confidence > 0.9


def test_a_washer_is_round_and_a_small_bracket_has_no_symmetry():
    washer = [32 * np.array([np.cos(a), np.sin(a)]) for a in np.linspace(0, 2 * np.pi, 90)]
    assert fitted((washer, NUT[1]), steps=1, symmetry=360).card["symmetry"] == 360
    small = an.fit_reference(drawn((BRACKET, pose(zoom=0.35))), steps=1, quiet=True)
    assert small.card["symmetry"] == 1


def test_a_mask_picks_the_part_out_of_clutter():
    clutter = torch.nn.functional.interpolate(torch.rand(1, 1, 30, 40), (150, 200), mode="bicubic")
    with pytest.raises(ValueError, match=r"not plain.*mask"):
        an.fit_reference(clutter[0].clamp(0, 1))
    mask = torch.zeros(150, 200, dtype=torch.bool)
    mask[45:105, 70:130] = True
    canon = an.fit_reference(clutter[0].clamp(0, 1), mask=mask, steps=150, quiet=True)
    found = canon.estimate(clutter.clamp(0, 1).rot90(1, (2, 3)))
    turn = torch.tensor([[0.0, -1, 199], [1, 0, 0], [0, 0, 1]])
    torch.testing.assert_close(found.matrix[0], turn, atol=0.1, rtol=0)


def test_the_mask_leaves_out_a_rail_and_follows_a_part_that_shows_in_hue_alone():
    cover = (drawn((BRACKET, pose()), belt=0, colour=255))[0]
    image = torch.stack([0.3 + 0.4 * cover, 0.7 - 0.4 * cover, 0.5 + 0 * cover])
    canon = an.fit_reference(with_rail(image) * lights()["gradient"], steps=1, quiet=True)
    assert ((canon.mask > 0) != (cover > 0.5)).float().sum() < 0.2 * cover.sum()
    assert (canon.reference[95, 90] - canon.reference[60, 110]).abs() > 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image": torch.zeros(1, 80, 80)}, "nothing but"),
        ({"image": torch.rand(2, 1, 80, 80)}, "one image"),
        ({"image": drawn((NUT, pose(zoom=0.15)))}, "pixels across"),
        ({"mask": torch.ones(9, 9)}, "9 x 9"),
        ({"mask": torch.zeros(150, 200)}, "all black"),
        ({"group": "shear"}, "groups"),
        ({"symmetry": 0}, "symmetry"),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        an.fit_reference(**{"image": drawn((NUT, pose())), **options})


def test_the_command_fits_and_straightens(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("affinet.parts.fit._USABLE", 0)  # The run is short.
    golden = saved(drawn((NUT, pose())), tmp_path / "golden.png")
    frame = saved(drawn((NUT, pose(70, 0.9, (60, 60)))), tmp_path / "frame.png")
    model = str(tmp_path / "nut.safetensors")
    for options, status in ([], "2"), (["--reference", "--size", "9"], "2"):
        with pytest.raises(SystemExit, match=status):
            main(["fit", golden, "-o", model, *options])
    with pytest.raises(SystemExit, match="0"):
        main(["fit", golden, "-o", model, "--reference", "--symmetry", "6", "--steps", "100"])
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["straighten", frame, "--model", model, "-o", str(tmp_path / "out"), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert misplacement(torch.tensor(result["matrix"]), pose(10, 0.9, (60, 60))) < 0.4
    assert Image.open(result["output"]).size == (200, 150)


def test_the_example_finds_the_chip_and_nothing_on_the_good_part(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["inspect_parts.py", str(tmp_path), "--steps", "120"])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "inspect_parts.py", run_name="__main__")
    good, chipped = map(int, re.findall(r"(\d+) pixels differ", capsys.readouterr().out))
    assert good == 0
    assert chipped > 100
