import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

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
