import pytest

import affinet as an
from affinet.store import checkpoint


@pytest.mark.parametrize(
    "caught", [an.AffinetError, an.CheckpointError, checkpoint.CheckpointError, ValueError]
)
def test_a_bad_checkpoint_is_caught_by_any_of_its_names(caught, tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(caught, match="cut short"):
        an.load(tmp_path / "empty")
