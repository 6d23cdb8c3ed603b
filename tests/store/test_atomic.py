import errno
import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from affinet.store.atomic import atomic_path, partial_path, rename_if_free


def fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("hard_links", [True, False])
def test_of_many_that_want_a_name_one_gets_it(tmp_path, monkeypatch, hard_links):
    if not hard_links:
        monkeypatch.setattr("os.link", fail_with(errno.EPERM))
    together = Barrier(8)
    monkeypatch.setattr("os.fsync", lambda _: together.wait(30))  # All have seen the name free.

    def write(number):
        with partial_path(tmp_path / "a") as partial:
            partial.write_text(str(number))
            return rename_if_free(partial, tmp_path / "a")

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(write, range(8)))
    assert sum(won) == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(won.index(True))]


def test_a_full_disk_names_the_target(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", fail_with(errno.ENOSPC))
    with pytest.raises(OSError, match="No space") as caught, atomic_path(tmp_path / "a") as partial:
        partial.write_text("x")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path / "a"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["file/a", "file/deeper/a", "loop/a"])
def test_a_place_that_cannot_be_written_to_names_the_target(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="cannot be written") as caught, atomic_path(tmp_path / name):
        pass
    assert caught.value.filename == str(tmp_path / name)


@pytest.mark.parametrize("error", [TimeoutError(), FileNotFoundError(errno.ENOENT, "", "source")])
def test_an_error_about_something_else_is_left_as_it_is(tmp_path, error):
    with pytest.raises(type(error)) as caught, atomic_path(tmp_path / "a"):
        raise error
    assert caught.value is error
