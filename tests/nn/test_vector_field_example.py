import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "predict_vector_field.py"


def test_the_equivariant_network_learns_and_carries_it_to_unseen_poses():
    errors = runpy.run_path(str(EXAMPLE))["main"](steps=40)
    assert errors["equivariant"][1] < errors["plain CNN"][1] / 1.25
