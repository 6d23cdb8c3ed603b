"""The poses and views of saved models change only when their weights do."""

import json
from pathlib import Path

import pytest
import torch
from released_poses import CASES, findings

PINNED = json.loads(Path(__file__).with_name("poses.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_saved_model_finds_what_it_found(case):
    found, pinned = findings(case), PINNED[case]
    assert (found["size"], found["changed"]) == (pinned["size"], pinned["changed"])
    for name, tolerance in (("linear", 1e-3), ("shift", 0.2), ("angle", 0.05), ("view", 5e-3)):
        pair = (torch.tensor(values[name]) for values in (found, pinned))
        torch.testing.assert_close(*pair, atol=tolerance, rtol=0, msg=f"{name} changed")
