import copy
import json
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import interpolate, pad
from torchvision.transforms.functional import to_pil_image

import affinet as an
from affinet.canonical import CentreCrop, Whitening
from affinet.cli.main import main
from affinet.data.source import ImageSource
from affinet.models import PoseNet
from affinet.objects import fit as objects_fit
from affinet.objects.training.survey import Survey, frame_objects
from affinet.objects.training.task import PoseTask
from affinet.store.checkpoint import read_checkpoint, write_checkpoint
from affinet.training import bank, loop

pytestmark = pytest.mark.filterwarnings("ignore:This model is not worth using")


def quick_fit(data, channels=1, **settings):
    torch.manual_seed(5)
    network = PoseNet(channels, widths=[8, 8], depths=[1, 1])
    defaults = {
        "steps": 6,
        "batch_size": 8,
        "working_size": 12,
        "network": network,
        "device": "cpu",
    }
    return an.fit(data, **defaults | settings)


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def landscapes(count, side=24):
    """Clutter under a blue sky."""
    clutter = interpolate(torch.rand(count, 3, 8, 8), side, mode="bicubic")
    height = torch.linspace(1, 0, side)[:, None]
    return (0.2 * clutter + 0.8 * torch.stack([1 - height, 1 - height, height])).clamp(0, 1)


@pytest.fixture
def interrupt_at(monkeypatch):
    """Saves at every step, and presses Ctrl-C once, before the step given."""
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    take_step, taken = loop.take_step, []

    def arm(step):
        def counted(*arguments):
            taken.append(1)
            if len(taken) == step:
                raise KeyboardInterrupt
            return take_step(*arguments)

        monkeypatch.setattr(loop, "take_step", counted)
        return taken

    return arm


def test_it_learns_the_upright_of_objects(digits, digit_labels):
    canon = quick_fit(digits[digit_labels == 7], steps=120, batch_size=16, working_size=16)
    assert isinstance(canon.centring, Whitening)
    assert not canon.training
    turned = digits[digit_labels == 7].rot90(1, (2, 3))
    assert (canon(turned).angle - 90).abs().median() < 25


def test_it_learns_the_upright_of_cluttered_colour_pictures(capsys):
    canon = quick_fit(landscapes(100), 3, group="rotation", steps=120, batch_size=16)
    assert "colour images, treated as cluttered" in capsys.readouterr().err
    turned = landscapes(20, side=61).rot90(-1, (2, 3))
    assert (canon(turned).angle + 90).abs().median() < 20
    # Chance is 0.08, and from 0.54 a model is worth using.
    assert canon.card["scores"]["within_15_degrees"] > 0.55
    assert canon.card["worth_using"]


def test_nothing_but_content_tells_the_pose():
    noise = torch.rand(300, 3, 24, 24)
    with pytest.warns(UserWarning, match="not worth using.*chance gives 8%.*one kind of subject"):
        canon = quick_fit(noise[:44], 3, steps=80, batch_size=16, validation=noise[44:])
    assert canon.card["scores"]["median_degrees"] > 60
    assert not canon.card["worth_using"]
    assert canon(torch.rand(100, 3, 24, 24)).confidence.max() < 0.25


@pytest.mark.parametrize(("group", "angle", "chance"), [("affine", 30, 0.5), ("scale", 180, 1)])
def test_chance_follows_the_poses_that_are_trained_on(digits, group, angle, chance):
    ranges = an.PoseRanges(angle=angle, shear=0)
    card = quick_fit(digits[:9], group=group, ranges=ranges, steps=1).card
    assert card["chance"]["within_15_degrees"] == pytest.approx(chance, abs=0.01)
    assert not card["worth_using"]
    assert ("pose error" in card["verdict"]) == (group == "scale")


@pytest.mark.parametrize("stop", [None, 5])
def test_the_best_weights_are_kept_through_a_resume(digits, monkeypatch, interrupt_at, stop):
    monkeypatch.setattr(loop, "_SHORT", 0)
    seen = []

    def worse_after_the_third(task):
        seen.append(copy.deepcopy(task.model))
        return {"within_15_degrees": 1.0, "pose_error": abs(len(seen) - 3)}

    monkeypatch.setattr(PoseTask, "validate", worse_after_the_third)
    if stop:
        interrupt_at(stop)
        with pytest.raises(KeyboardInterrupt):
            quick_fit(digits[:30])
    canon = quick_fit(digits[:30])
    assert (len(seen), canon.card["scores"]["step"]) == (6, 3)
    assert same_weights(canon, seen[2])
    assert not same_weights(canon, seen[-1])


def test_the_callers_network_is_left_as_it_was(digits):
    network = PoseNet(1, widths=[8], depths=[1])
    before = copy.deepcopy(network)
    assert not same_weights(quick_fit(digits[:9], network=network).network, before)
    assert same_weights(network, before)
    assert network.training


@pytest.mark.parametrize("group", an.GROUPS, ids=str)
def test_every_group_trains_with_its_default_network(group, digits):
    canon = an.fit(digits[:4], group, steps=1, batch_size=2, working_size=8, device="cpu")
    assert canon.group == group
    assert canon(digits[:2]).valid.all()


def test_small_objects_on_a_large_canvas_keep_their_detail(digits):
    pages = [pad(digit, [40 * i, 500 - 40 * i, 300, 60]) for i, digit in enumerate(digits[:8])]
    survey = Survey.of(ImageSource(pages), quiet=True)
    framing = frame_objects(survey, survey.size, an.Group("affine"), None)
    assert survey.isolated
    assert framing.shrink(pages[0]).sum().item() == pytest.approx(pages[0].sum().item(), rel=0.1)


def test_objects_that_reach_the_border_are_still_objects(digits):
    assert Survey.of(ImageSource(digits[:40, :, 7:-7, 5:-5]), quiet=True).isolated


def test_choices_can_be_overridden(digits):
    ranges = an.PoseRanges(angle=30, scale=(1, 1), shear=0, shift=0.05)
    canon = quick_fit(digits[:9], network=None, centring="crop", size=(20, 30), ranges=ranges)
    assert isinstance(canon.centring, CentreCrop)
    assert canon.network.config["centres"]
    assert (canon.centring.side, canon.size, canon.ranges) == (12, (20, 30), ranges)


def test_datasets_may_mix_sizes_kinds_and_labels(digits):
    items = [
        (to_pil_image(digits[0]).resize((50, 40)).convert("RGB"), 3),
        (digits[1] * 255).byte(),
        {"image": digits[2].double()},
        digits[3, 0].numpy(),
    ]
    assert quick_fit(items).size == (28, 28)


@pytest.mark.parametrize("resume", ["file", "cache"])
def test_a_resumed_run_equals_an_unbroken_one(digits, tmp_path, interrupt_at, resume):
    unbroken = quick_fit(digits[:30])
    settings = {"resume": tmp_path / "run.state" if resume == "file" else True}
    taken = interrupt_at(4)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(digits[:30], **settings)
    assert same_weights(quick_fit(digits[:30], **settings), unbroken)
    assert len(taken) == 7
    assert not same_weights(quick_fit(digits[:30], seed=1), unbroken)


def test_a_time_budget_resumes_with_what_is_left(digits, tmp_path, interrupt_at, monkeypatch):
    taken = interrupt_at(5)
    monkeypatch.setattr(loop, "monotonic", lambda: 10.0 * len(taken))
    settings = {"steps": None, "minutes": 1, "resume": tmp_path / "s", "metrics": tmp_path / "m"}
    with pytest.raises(KeyboardInterrupt):
        quick_fit(digits[:30], **settings)
    quick_fit(digits[:30], **settings)
    lines = [json.loads(line) for line in (tmp_path / "m").read_text().splitlines()]
    assert [(line["step"], line["seconds"]) for line in lines] == [(n, 10 * n) for n in range(1, 7)]
    assert {"loss", "within_15_degrees", "median_degrees"} < set(lines[-1])


def test_the_state_of_another_run_is_refused_and_kept(digits, tmp_path):
    quick_fit(digits[:30], resume=tmp_path / "run.state")
    before = (tmp_path / "run.state").read_bytes()
    with pytest.raises(ValueError, match="different run: seed was 0 and is now 3"):
        quick_fit(digits[:30], resume=tmp_path / "run.state", seed=3)
    assert (tmp_path / "run.state").read_bytes() == before


@pytest.mark.parametrize("change", ["data", "validation", "learning_rate", "distortion"])
def test_any_change_of_the_data_or_the_recipe_is_noticed(digits, tmp_path, change):
    settings = {"data": digits[:450], "validation": digits[450:460], "resume": tmp_path / "state"}
    quick_fit(**settings, steps=1)
    if change in settings:
        settings[change] = settings[change].clone()
        settings[change][1, 0, 13, 13] = 0.123  # In no sample of the images, or of their pixels.
    else:
        settings[change] = 0.003
    with pytest.raises(an.CheckpointError, match=r"different run.*--restart"):
        quick_fit(**settings, steps=2)
    assert quick_fit(**settings, steps=2, restart=True).card["scores"]["step"] == 2


def test_a_state_with_weights_that_are_not_finite_is_not_resumed(digits, tmp_path):
    quick_fit(digits[:9], steps=1, resume=tmp_path / "state")
    tensors, header = read_checkpoint(tmp_path / "state")
    tensors["model.network.head.score.weight"] *= torch.nan
    write_checkpoint(tmp_path / "state", tensors, header)
    with pytest.raises(an.CheckpointError, match=r"NaN.*head\.score.*--restart"):
        quick_fit(digits[:9], resume=tmp_path / "state")


def test_streaming_equals_holding_the_images(digits, monkeypatch):
    held = quick_fit(digits[:30])
    monkeypatch.setattr(bank, "MEMORY_BYTES", 0)
    assert same_weights(quick_fit(digits[:30]), held)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (torch.rand(1, 1, 9, 9), {}, "at least 2 images"),
        (torch.zeros(5, 1, 9, 9), {}, "blank"),
        (torch.full((5, 1, 9, 9), 255.0), {}, r"in \[0, 1\]"),
        (torch.rand(5, 9, 9, 3), {}, r"\(1 or 3, H, W\)"),
        (iter([]), {}, "Dataset with a length"),
        (torch.rand(5, 1, 9, 9), {"minutes": 0}, "minutes must be above 0"),
        (torch.rand(5, 1, 9, 9), {"steps": 0}, "steps must be"),
        (torch.rand(5, 1, 9, 9), {"centring": "middle"}, "auto, whiten, crop"),
        (torch.rand(5, 1, 9, 9), {"ranges": an.PoseRanges(scale=(0.1, 1))}, "smallest scale"),
    ],
)
def test_bad_input_is_explained(data, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(data, **settings)


@pytest.fixture
def folder(tmp_path, digits):
    (tmp_path / "in" / "é [1]").mkdir(parents=True)
    (tmp_path / "in" / ".DS_Store").write_bytes(b"\0")
    for index in range(10):
        to_pil_image(1 - digits[index]).save(tmp_path / "in" / "é [1]" / f"{index}.PNG")
    return tmp_path / "in"


def fit_arguments(folder, output):
    return [
        "fit",
        str(folder),
        "-o",
        str(output),
        "--steps=3",
        "--batch-size=4",
        "--working-size=8",
    ]


@pytest.fixture
def any_model_will_do(monkeypatch):
    monkeypatch.setattr(objects_fit, "_USEFUL", -1)


@pytest.mark.usefixtures("any_model_will_do")
def test_the_command_names_a_broken_file_and_does_the_rest(folder, tmp_path, capsys):
    (folder / "cut.png").write_bytes((folder / "é [1]" / "0.PNG").read_bytes()[:60])
    with pytest.raises(SystemExit, match="1"):
        main(fit_arguments(folder, tmp_path / "m.safetensors"))
    assert "cut.png" in capsys.readouterr().err
    assert an.load(tmp_path / "m.safetensors").card["scores"]["step"] == 3
    assert {p.name for p in tmp_path.glob("m.*")} == {
        "m.safetensors",
        "m.safetensors.metrics.jsonl",
    }


def test_the_command_never_replaces_a_picture(folder, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(fit_arguments(folder, folder / "é [1]" / "0.PNG"))
    assert "not replaced" in capsys.readouterr().err


def exit_of(arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["in/é [1]/0.PNG", "old", "notes", "m", "m.state", "in"])
def test_metrics_replace_nothing_else(folder, tmp_path, name):
    an.load("digits").save(tmp_path / "old")
    (tmp_path / "notes").write_text('{"step": "boil the water"}\n')
    before = contents(tmp_path)
    assert exit_of([*fit_arguments(folder, tmp_path / "m"), "--metrics", tmp_path / name]) == 1
    assert contents(tmp_path) == before


def test_a_state_and_a_model_never_replace_each_other(folder, tmp_path):
    an.load("digits").save(tmp_path / "m.state")
    quick_fit(folder, resume=tmp_path / "run")
    before = contents(tmp_path)
    assert exit_of([*fit_arguments(folder, tmp_path / "m"), "--restart"]) == 1
    assert exit_of(fit_arguments(folder, tmp_path / "run")) == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("source", "option", "status"),
    [("nosuch", "--seed=0", 1)]
    + [
        ("in", x, 2)
        for x in ("--steps=0", "--batch-size=100000", "--group=x", "--angle=200", "--device=abacus")
    ],
)
def test_a_restart_that_cannot_begin_keeps_the_state(folder, tmp_path, source, option, status):
    quick_fit(folder, resume=tmp_path / "m.state")
    before = contents(tmp_path)
    assert (
        exit_of([*fit_arguments(tmp_path / source, tmp_path / "m"), "--restart", option]) == status
    )
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("any_model_will_do")
@pytest.mark.parametrize("kept", [5, 40, -100])
def test_a_cut_state_asks_for_a_restart_which_works(folder, tmp_path, capsys, kept):
    state, arguments = tmp_path / "m.state", fit_arguments(folder, tmp_path / "m")
    quick_fit(folder, resume=state)
    state.write_bytes(state.read_bytes()[:kept])
    assert exit_of(arguments) == 1
    assert "--restart" in capsys.readouterr().err
    assert exit_of([*arguments, "--restart"]) == 0
    said = capsys.readouterr()
    assert "chance: 8." in said.out


def test_damaged_lines_of_metrics_are_dropped(digits, tmp_path):
    settings = {"resume": tmp_path / "state", "metrics": tmp_path / "log"}
    quick_fit(digits[:9], steps=1, **settings)
    with (tmp_path / "log").open("ab") as log:
        log.write(b'\xff\0\n[]\n{"step": 1, "sec')
    quick_fit(digits[:9], steps=2, **settings)
    assert [json.loads(x)["step"] for x in (tmp_path / "log").read_text().splitlines()] == [1, 2]


WORKER = """
import os, sys, torch, affinet as an
from affinet.training import loop
torch.distributed.init_process_group("gloo")
loop.SECONDS_BETWEEN_SAVES = 0
settings = dict(steps=4, batch_size=4, working_size=8, device="cpu")
unbroken = an.fit(sys.argv[1], **settings, resume=False)

take_step, taken = loop.take_step, []
def counted(*arguments):
    taken.append(arguments[2])
    if len(taken) == 3:
        raise InterruptedError
    return take_step(*arguments)
loop.take_step = counted
try:
    an.fit(sys.argv[1], **settings, resume="run.state")
except InterruptedError:
    resumed = an.fit(sys.argv[1], **settings, resume="run.state")
weights = [torch.cat([x.flatten() for x in c.state_dict().values()]) for c in (unbroken, resumed)]
torch.save([*weights, taken[0]], os.environ["RANK"])
torch.distributed.destroy_process_group()
"""


def test_two_processes_share_weights_not_batches_and_resume(folder, tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "worker.py", folder], cwd=tmp_path, check=True, timeout=300
    )
    (first, resumed, batch), (second, _, other_batch) = (torch.load(tmp_path / n) for n in "01")
    assert torch.equal(first, second)
    assert torch.equal(first, resumed)
    assert not set(batch.tolist()) & set(other_batch.tolist())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_a_gpu(digits):
    assert quick_fit(digits[:30], device="cuda")(digits[:2]).valid.all()
