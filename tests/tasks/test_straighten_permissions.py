import errno
import os
import stat
import struct
from pathlib import Path

import pytest
from pins import pin, pin_canonicalizer

import affinet as an
from affinet.io.writing import Rewrite

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these set POSIX permissions")


@pytest.fixture(autouse=True)
def _with_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    Path("in/sub").mkdir(parents=True)
    pin(30).save("in/sub/a.png")
    yield
    os.umask(before)


@pytest.fixture
def other_group():
    groups = {1234} if os.geteuid() == 0 else set(os.getgroups()) - {os.stat(".").st_gid}
    return groups.pop() if groups else pytest.skip("the user is in only one group")


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def result(out="out", **options):
    return an.straighten("in", out, model=pin_canonicalizer(), **options)[0].output


def let_a_user_read(path, kind):
    """An ACL for the owner and user 1234 alone, as `setfacl` stores it."""
    entries = [(1, 7, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", acl)
    except (OSError, AttributeError):
        pytest.skip("this disk has no POSIX ACLs")


@pytest.mark.parametrize(
    ("given", "expected"),
    [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o604, 0o600), (0o777, 0o644)],
    ids=oct,
)
@pytest.mark.parametrize("options", [{}, {"max_angle": 1}, {"overwrite": True}])
def test_no_draft_or_result_is_more_readable_than_its_input(monkeypatch, given, expected, options):
    result()
    os.chmod("in/sub/a.png", given)
    drafts, write = [], Rewrite.write
    monkeypatch.setattr(
        Rewrite, "write", lambda self, path: (drafts.append(mode_of(path)), write(self, path))[1]
    )
    assert [mode_of(result(**options))] == [expected] == drafts


def test_the_umask_still_counts():
    os.umask(0o077)
    os.chmod("in/sub/a.png", 0o640)
    assert mode_of(result()) == 0o600


@pytest.mark.parametrize("folder", ["in", "in/sub"])
def test_a_private_folder_gives_private_results_outside_it(folder):
    os.chmod(folder, 0o700)
    assert (mode_of(result()), mode_of(result("in/sub/out"))) == (0o600, 0o644)


def test_only_the_inputs_own_group_may_read(other_group, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    os.chown("in/sub/a.png", -1, other_group)
    os.chmod("in/sub/a.png", 0o640)
    assert (mode_of(path := result()), os.stat(path).st_gid) == (0o640, other_group)
    monkeypatch.setattr("os.chown", refuse)
    assert mode_of(result()) == 0o600


def test_the_mask_of_an_acl_is_not_given_to_the_group():
    let_a_user_read("in/sub/a.png", "access")
    assert mode_of(result()) == 0o600


def test_an_acl_of_the_output_folder_lets_nobody_new_read():
    os.chmod("in/sub/a.png", 0o640)
    Path("out").mkdir()
    let_a_user_read("out", "default")
    assert mode_of(result()) == 0o600
