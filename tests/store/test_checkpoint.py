import os
from random import Random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import affinet as an
from affinet.store.atomic import atomic_path
from affinet.store.checkpoint import CheckpointError, read_checkpoint, write_checkpoint


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "new folder" / "é [1].safetensors"
    write_checkpoint(path, {"weight": torch.arange(600.0).view(20, 30).T}, {"sizes": [1, 2]})
    return path


def test_tensors_and_header_come_back(path):
    tensors, header = read_checkpoint(path)
    assert torch.equal(tensors["weight"], torch.arange(600.0).view(20, 30).T)
    assert header == {"sizes": [1, 2]}


@pytest.mark.parametrize("kept", [0, 5, 40, 1000, -1])
def test_a_cut_file_is_called_cut(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match="cut short"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save({"weight": torch.ones(3)}, path),
        lambda path: save_file({"weight": torch.ones(3)}, path),
        lambda path: path.write_text("<html>Not found</html>"),
    ],
)
def test_a_foreign_file_is_called_foreign(path, write):
    write(path)
    with pytest.raises(CheckpointError, match="not an affinet checkpoint"):
        read_checkpoint(path)


def test_zeroed_bytes_are_called_damage(path):
    content = path.read_bytes()
    path.write_bytes(content[:-900] + bytes(600) + content[-300:])
    with pytest.raises(CheckpointError, match="do not match its checksum"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"[1, 2]", b"[1, 3]"),
        (b"[30,20]", b"[20,30]"),
        (b"F32", b"I32"),
        (b"weight", b"height"),
        (b"sha256", b"sha257"),
        (b'version":"2"', b'version":"1"'),
    ],
)
def test_the_checksum_covers_the_header(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(CheckpointError, match="do not match its checksum"):
        read_checkpoint(path)


def test_no_flipped_bit_goes_unnoticed(path):
    content, rng = path.read_bytes(), Random(0)
    for place in [*range(300), *rng.sample(range(300, len(content)), 20)]:
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.randrange(8)
        path.write_bytes(flipped)
        with pytest.raises(CheckpointError):
            read_checkpoint(path)


def test_tensors_of_every_kind_come_back(path):
    tensors = {str(t): torch.ones(2, dtype=t) for t in (torch.bfloat16, torch.bool, torch.float64)}
    tensors |= {
        "lone": torch.tensor(3),
        "empty": torch.ones(0, 4),
        "slice": torch.ones(3, 3)[:1, 0],
    }
    tensors["channels last"] = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    write_checkpoint(path, tensors, {"name": "é\udc80"})
    torch.testing.assert_close(read_checkpoint(path)[0], tensors, atol=0, rtol=0)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="pipe"):
        read_checkpoint(tmp_path / "pipe")


def test_a_newer_file_is_called_newer(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    newer = path.with_name("newer")
    save_file(load_file(path), newer, {**metadata, "format_version": "99"})
    with pytest.raises(CheckpointError, match=r"newer affinet.*99"):
        read_checkpoint(newer)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()

    def write():
        with atomic_path(path) as partial:
            partial.write_bytes(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("other", ["notes", "another program's weights", "the state of a run"])
def test_a_model_replaces_only_a_model(tmp_path, other):
    path, canon = tmp_path / "model.safetensors", an.load("digits")
    if other == "notes":
        path.write_text("a week of work")
    elif other == "the state of a run":
        write_checkpoint(path, {"x": torch.ones(1)}, {"kind": "training"})
    else:
        save_file({"x": torch.ones(1)}, path, {"format": "pt"})
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="not an affinet model"):
        canon.save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 40, -100, None])
def test_a_model_replaces_a_model_even_if_that_is_cut_short(tmp_path, kept):
    path, canon = tmp_path / "model.safetensors", an.load("digits")
    canon.save(path)
    path.write_bytes(path.read_bytes()[:kept])
    canon.card = {"new": True}
    canon.save(path)
    assert an.load(path).card["new"]
