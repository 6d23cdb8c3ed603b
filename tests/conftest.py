import pytest
import torch

from affinet.data.sample import sample_digits


@pytest.fixture(autouse=True)
def _seeded_and_cacheless(tmp_path_factory, monkeypatch):
    torch.default_generator.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def digits():
    return sample_digits()[0] / 255


@pytest.fixture(scope="session")
def digit_labels():
    return sample_digits()[1]
