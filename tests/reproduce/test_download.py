"""Downloads, from a server of our own on the loopback interface."""

import gzip
import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from affinet.data import sample
from affinet.data.idx import read_mnist
from affinet.reproduce.data import download
from affinet.reproduce.data.download import DATA_SETS, dataset_folder

PACKAGED = {
    path.name.replace("t10k", prefix): path.read_bytes()
    for path in (Path(sample.__file__).parent / "samples").glob("t10k-*")
    for prefix in ("train", "t10k")
}
FIRST = "train-images-idx3-ubyte.gz"


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        self.server.asked.append(self.path)
        manner, data_set, name = self.path.strip("/").split("/")
        if manner == "missing" or data_set != "mnist":
            return self.send_error(404)
        if manner == "silent":
            return self.rfile.read()
        content = gzip.decompress(PACKAGED[name])
        body = gzip.compress(content[:-1] + b"?" if manner == "corrupt" else content, 1)
        self.send_response(200)
        if manner != "unannounced":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if manner == "short" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """The packaged digits stand in for MNIST, and no data set knows any other server."""
    digests = {
        name.partition("-idx")[0]: hashlib.sha256(gzip.decompress(body)).hexdigest()
        for name, body in sorted(PACKAGED.items(), reverse=True)
    }
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        for name, data_set in DATA_SETS.items():
            local = replace(data_set, mirrors=(f"{server.url}/usual/{name}",))
            local = replace(local, digests=digests) if name == "mnist" else local
            monkeypatch.setitem(DATA_SETS, name, local)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("AFFINET_MIRROR", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_recompressed_files_are_fetched_once_and_a_damaged_one_again(server, digit_labels):
    folder = dataset_folder("mnist")
    assert read_mnist(folder, "test")[1].equal(digit_labels)
    assert (folder / FIRST).read_bytes() != PACKAGED[FIRST]
    assert dataset_folder("mnist") == folder
    assert len(server.asked) == 4
    (folder / FIRST).write_bytes(PACKAGED[FIRST][:100])
    dataset_folder("mnist")
    assert server.asked[4:] == [f"/usual/mnist/{FIRST}"]


@pytest.mark.parametrize(
    ("manner", "cause"),
    [
        ("corrupt", "checksum"),
        ("short", "IncompleteRead"),
        ("missing", "404"),
        ("silent", "timed out"),
    ],
)
def test_a_bad_download_is_named_and_leaves_nothing(server, monkeypatch, tmp_path, manner, cause):
    if manner == "silent":
        monkeypatch.setattr(download, "_SECONDS_OF_SILENCE", 0.05)
    monkeypatch.setenv("AFFINET_MIRROR", f"{server.url}/{manner}/")
    with pytest.raises(OSError, match=f"{cause}.*Give a folder"):
        dataset_folder("mnist")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("manner", ["good", "unannounced"])
def test_a_file_past_the_size_limit_is_refused(server, monkeypatch, manner):
    monkeypatch.setattr(download, "_MOST_BYTES", 1000)
    monkeypatch.setenv("AFFINET_MIRROR", f"{server.url}/{manner}")
    with pytest.raises(OSError, match="past the limit of 1,000 bytes"):
        dataset_folder("mnist")


def test_the_next_mirror_serves_when_one_fails(server, monkeypatch):
    monkeypatch.setenv("AFFINET_MIRROR", f"{server.url}/corrupt {server.url}/good")
    assert len(read_mnist(dataset_folder("mnist"), "all-train")[0]) == 500
    assert [path.split("/")[1] for path in server.asked] == ["corrupt", "good"] * 4


def test_a_mirror_may_be_a_file_url(server, monkeypatch, tmp_path):
    (tmp_path / "a disk" / "mnist").mkdir(parents=True)
    for name, body in PACKAGED.items():
        (tmp_path / "a disk" / "mnist" / name).write_bytes(body)
    monkeypatch.setenv("AFFINET_MIRROR", (tmp_path / "a disk").as_uri())
    assert (dataset_folder("mnist") / FIRST).read_bytes() == PACKAGED[FIRST]
    assert server.asked == []


def test_a_given_folder_is_checked_and_never_filled(server, tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        dataset_folder("mnist", raw)
    raw.mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="lacks MNIST's train-"):
        dataset_folder("mnist", raw)
    for name, body in PACKAGED.items():
        (raw / name.removesuffix(".gz")).write_bytes(gzip.decompress(body))
    assert dataset_folder("mnist", raw) == dataset_folder("mnist", tmp_path) == raw
    with pytest.raises(ValueError, match=r"not Fashion-MNIST's file.*checksum"):
        dataset_folder("fashion-mnist", raw)
    with pytest.raises(ValueError, match="one of mnist, fashion-mnist"):
        dataset_folder("fashion")
    assert server.asked == []


def test_the_checksums_are_those_of_debians_fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    assert dataset_folder("fashion-mnist", folder) == folder
