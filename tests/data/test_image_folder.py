import pickle

import pytest
from PIL import Image

from affinet.data.folder import BrokenImage, ImageFolder


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB" if "rgb" in name else "L", (5, 3), "white").save(root / name, "PNG")
    return root


def test_images_are_found_at_any_depth_and_strays_are_not(tmp_path):
    wanted = ["a.PNG", "b [1] (copy)/déjà vu/rgb.JPEG"]
    strays = [".DS_Store", "._a.PNG", "__MACOSX/a.png", ".cache/a.png", "notes.txt", "Thumbs.db"]
    root = fill(tmp_path / "[scans]", *wanted, *strays)
    (root / "loop").symlink_to(root)
    folder = pickle.loads(pickle.dumps(ImageFolder(root)))
    assert folder.paths == [root / name for name in wanted]
    assert [tuple(image.shape) for image in folder] == [(1, 3, 5), (3, 3, 5)]


def test_a_broken_file_fails_only_when_it_is_asked_for(tmp_path):
    (fill(tmp_path, "a.png") / "b.png").write_text("not an image")
    folder = ImageFolder(tmp_path)
    assert folder[0].min() == 1
    with pytest.raises(BrokenImage, match=r"b\.png"):
        folder[1]


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ImageFolder(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="holds no images"):
        ImageFolder(tmp_path)


def test_labels_are_folder_numbers_or_else_sorted_names(tmp_path):
    assert ImageFolder(fill(tmp_path / "n", "10/a.png", "2/x/a.png")).labels() == [10, 2]
    assert ImageFolder(fill(tmp_path / "w", "dog/a.png", "cat/a.png")).labels() == [0, 1]
    with pytest.raises(ValueError, match=r"loose\.png lies directly"):
        ImageFolder(fill(tmp_path / "w", "loose.png")).labels()
