import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pdf_files import scanned
from text_pages import page, turned

import affinet as an
from affinet.cli.main import main
from affinet.io.writing import Rewrite
from affinet.tasks.straightening.file import FileCorrector


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    scanned(*(turned(page(), 2 + 45 * n) for n in range(7))).save("in/long.pdf")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def alone(**options):
    """The results and the files of a run with one job."""
    results, written = an.straighten("in", "out", **options), contents("out")
    Path("out").rename("first")
    return results, written


def test_a_pdfs_pages_are_shared_out_with_the_same_result(monkeypatch):
    expected, shares, share = alone(pages="2-"), [], FileCorrector.share
    monkeypatch.setattr(
        FileCorrector, "share", lambda *given: (shares.append(given[2]), share(*given))[1]
    )
    with ThreadPoolExecutor(2) as executor:
        assert (
            an.straighten("in", "out", pages="2-", executor=executor),
            contents("out"),
        ) == expected
    assert sorted(shares) == [[number] for number in range(2, 8)]


def test_jobs_share_a_single_pdf():
    expected = alone()
    assert (an.straighten("in", "out", jobs=2), contents("out")) == expected


def test_a_pdf_that_changes_between_its_shares_fails(monkeypatch):
    assemble = FileCorrector.assemble

    def late(*arguments):
        scanned(*[page().copy() for _ in range(7)]).save("in/long.pdf")
        return assemble(*arguments)

    monkeypatch.setattr(FileCorrector, "assemble", late)
    with ThreadPoolExecutor(1) as executor:
        (failure,) = an.straighten("in", "out", executor=executor)
    assert "it was changed" in failure.error


def test_an_executor_that_has_stopped_ends_the_run():
    (executor := ThreadPoolExecutor(1)).shutdown()
    with pytest.raises(ConnectionError, match="the executor has stopped"):
        an.straighten("in", "out", executor=executor)


def test_a_cluster_gives_the_files_of_a_local_run_though_a_worker_is_killed(tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    for number, suffix in enumerate([".jfif", ".pgm", ".gif", ".TIFF", ".png"]):
        turned(page(), 5).save(f"in/sub/{number}{suffix}")
    Path("in/broken.png").write_text("text")
    results, written = alone()
    killed = tmp_path / "killed"

    def die_once_after_writing():
        os.chdir("/")  # As on another machine.
        write = Rewrite.write

        def fatal(self, path):
            dropped = write(self, path)
            if path.suffix == ".gif" and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return dropped

        Rewrite.write = fatal

    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Or its status pages take 8787.
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        client.run(die_once_after_writing)
        assert an.straighten("in", "out", executor=client.get_executor()) == results
        assert (killed.exists(), contents("out")) == (True, written)

        Path("out/sub/4.png").unlink()
        capsys.readouterr()
        address = cluster.scheduler_address
        with pytest.raises(SystemExit):
            main(["straighten", "in", "-o", "out", "--skip-done", "--scheduler", address])
        (line,) = capsys.readouterr().out.splitlines()
        assert line.startswith("in/sub/4.png")
        assert contents("out") == written
