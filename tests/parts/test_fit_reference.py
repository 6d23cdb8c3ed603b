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


def fitted(shape, **options):
    return an.fit_reference(drawn((shape, pose())), quiet=True, **options)


def saved(frame, path):
    Image.fromarray((255 * frame[0]).round().byte().numpy()).save(path)
    return str(path)


@pytest.fixture(scope="module")
def bracket():
    return fitted(BRACKET)


@pytest.mark.parametrize("light", lights())
@pytest.mark.parametrize("truth", [pose(37, 0.85, (50, 95)), pose(-151, 1.2, (140, 70))])
def test_a_part_is_found_anywhere_in_any_light_beside_a_rail(bracket, light, truth):
    found = bracket.estimate(with_rail(drawn((BRACKET, truth))) * lights()[light])
    assert misplacement(found.matrix[0], truth) < 0.4
    assert found.confidence > 0.9


def test_a_budget_trains_a_network_that_finds_the_part_by_itself(bracket, monkeypatch):
    assert bracket.network is None
    trained, barely = fitted(BRACKET, steps=200), fitted(BRACKET, steps=1)
    nothing = np.zeros((0, 3, 3)), np.zeros(0)
    monkeypatch.setattr("affinet.parts.correlation.Correlator.__call__", lambda *_: nothing)
    frames = [drawn((BRACKET, pose(angle, 1.1, (140, 70)))) for angle in range(10, 360, 45)]
    found, control = (int(x.estimate(frames).changed.sum()) for x in (trained, barely))
    assert found >= 7 > control


def test_a_part_whose_pose_is_undetermined_is_not_worth_using(monkeypatch):
    monkeypatch.setattr("affinet.parts.fit._ENOUGH", 0)  # No network could help.
    stripes = (torch.arange(60) % 23 < 9).float().expand(1, 60, 60)
    with pytest.warns(UserWarning, match="more than one direction"):
        canon = an.fit_reference(stripes + 0.002 * torch.randn(1, 60, 60), quiet=True)
    assert not canon.card["worth_using"]


def test_the_view_is_the_reference_and_a_defect_shows_in_the_difference(bracket):
    chipped = (*BRACKET, [(-20, -15), (-14, -15), (-14, -9), (-20, -9)])
    view = bracket(drawn((chipped, pose(110, 1.1, (70, 80)))))
    assert view.angle.item() == pytest.approx(110, abs=0.3)
    ys, xs = ((view.image[0] - drawn((BRACKET, pose()))).abs()[0] > 0.2).nonzero().T
    assert len(xs) > 20
    assert (xs - 82.5).abs().max() < 5
    assert (ys - 62.5).abs().max() < 5


@pytest.mark.parametrize("zoom", [0.6, 1, 1.8])
@pytest.mark.parametrize(("before", "after"), [(35, 210), (210, 35)])
def test_a_belt_on_the_other_side_of_the_parts_brightness(zoom, before, after):
    reference = drawn((BRACKET, pose(zoom=zoom)), belt=before, colour=110)
    canon, truth = an.fit_reference(reference, quiet=True), pose(60, 1, (95, 75))
    found = canon.estimate(drawn((BRACKET, pose(60, zoom, (95, 75))), belt=after, colour=110))
    assert found.confidence > 0.75
    assert misplacement(found.matrix[0], truth) < 0.6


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


@pytest.mark.parametrize("angle", range(0, 360, 50))
def test_views_gives_each_part_once(bracket, angle):
    truths = pose(angle, 0.85, (42, 42)), pose(-2 * angle, 1, (150, 50)), pose(77, 0.8, (85, 112))
    frame = drawn(*[(BRACKET, truth) for truth in truths])
    *three, fourth = bracket.views(frame, 4)
    misses = np.array([[misplacement(v.transform.matrix[0], t) for t in truths] for v in three])
    assert (misses.min(0) < 0.5).all()
    assert all(view.changed for view in three)
    assert not fourth.changed


def test_a_gears_teeth_are_told_apart_by_its_one_hole():
    gear = fitted(GEAR, group="rotation")
    assert gear.card["symmetry"] == 1
    for angle in range(5, 360, 47):
        truth = pose(angle, 1, (80, 70))
        matrix = gear.estimate(drawn((GEAR, truth))).matrix[0]
        assert misplacement(matrix, truth) < 0.4
        assert matrix.det() == pytest.approx(1, abs=1e-5)


def test_shear_is_undone_by_the_affine_group_alone(bracket):
    affine, truth = fitted(BRACKET, group="affine"), pose(70, 0.9, (110, 80), shear=25)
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
    assert fitted((washer, NUT[1]), symmetry=360).card["symmetry"] == 360
    small = an.fit_reference(drawn((BRACKET, pose(zoom=0.35))), quiet=True)
    assert small.card["symmetry"] == 1


def test_a_mask_picks_the_part_out_of_clutter():
    clutter = torch.nn.functional.interpolate(torch.rand(1, 1, 30, 40), (150, 200), mode="bicubic")
    mask = torch.zeros(150, 200, dtype=torch.bool)
    mask[45:105, 70:130] = True
    canon = an.fit_reference(clutter[0].clamp(0, 1), mask=mask, quiet=True)
    found = canon.estimate(clutter.clamp(0, 1).rot90(1, (2, 3)))
    turn = torch.tensor([[0.0, -1, 199], [1, 0, 0], [0, 0, 1]])
    torch.testing.assert_close(found.matrix[0], turn, atol=0.1, rtol=0)


def test_the_mask_leaves_out_a_rail_and_follows_a_part_that_shows_in_hue_alone():
    cover = (drawn((BRACKET, pose()), belt=0, colour=255))[0]
    image = torch.stack([0.3 + 0.4 * cover, 0.7 - 0.4 * cover, 0.5 + 0 * cover])
    canon = an.fit_reference(with_rail(image) * lights()["gradient"], quiet=True)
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


def test_the_command_fits_and_straightens(tmp_path, capsys):
    golden = saved(drawn((NUT, pose())), tmp_path / "golden.png")
    frame = saved(drawn((NUT, pose(70, 0.9, (60, 60)))), tmp_path / "frame.png")
    model = str(tmp_path / "nut.safetensors")
    for options, status in ([], "2"), (["--reference", "--size", "9"], "2"):
        with pytest.raises(SystemExit, match=status):
            main(["fit", golden, "-o", model, *options])
    with pytest.raises(SystemExit, match="0"):
        main(["fit", golden, "-o", model, "--reference", "--symmetry", "6"])
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["straighten", frame, "--model", model, "-o", str(tmp_path / "out"), "--json"])
    result = json.loads(capsys.readouterr().out)
    assert misplacement(torch.tensor(result["matrix"]), pose(10, 0.9, (60, 60))) < 0.4
    assert Image.open(result["output"]).size == (200, 150)


def test_the_example_finds_the_chip_and_nothing_on_the_good_part(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["inspect_parts.py", str(tmp_path)])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "inspect_parts.py", run_name="__main__")
    good, chipped = map(int, re.findall(r"(\d+) pixels differ", capsys.readouterr().out))
    assert good == 0
    assert chipped > 100
