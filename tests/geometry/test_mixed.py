import pickle

import pytest
import torch
from random_transforms import oblique
from torch.testing import assert_close

from affinet import Transform
from affinet.geometry.transform.transform import joined

SIZES, OUT = [(40, 56), (30, 31), (40, 56)], (48, 36)


@pytest.fixture
def parts():
    return [oblique(1, size, OUT, seed=seed) for seed, size in enumerate(SIZES)]


def test_each_image_goes_by_its_own_transform(parts):
    back, maps = pickle.loads(pickle.dumps(joined(parts))).inverse(), torch.rand(3, 2, *OUT)
    for name in ("images", "masks", "fields"):
        expected = [getattr(t.inverse(), name)(x) for t, x in zip(parts, maps, strict=True)]
        assert_close(getattr(back, name)(maps), expected)
    boxes, scores = torch.tensor([-99.0, -99, 99, 99]).expand(3, 1, 4), torch.rand(3, 1)
    assert back.boxes(boxes, clip=True)[:, 0, 2:].tolist() == [[w, h] for h, w in SIZES]
    assert back({"scores": scores})["scores"] is scores
    assert [mask.shape for mask in back.valid_mask()] == [(1, *size) for size in SIZES]
    assert joined(parts).valid_mask().shape == (3, 1, *OUT)
    with pytest.raises(ValueError, match="batch axis of 3"):
        back.points(torch.rand(5, 2))


def test_it_is_indexed_and_composed_like_any_transform(parts):
    mixed, after = joined(parts), oblique(3, OUT, (9, 9))
    assert (mixed.input_size, mixed.output_size, mixed[-2].input_size) == (None, OUT, SIZES[1])
    assert type(mixed[::2]) is type(mixed[[1]]) is Transform
    assert len(mixed[:0]) == 0
    assert_close((after @ mixed).matrix, after.matrix @ mixed.matrix)
    assert_close((mixed.inverse() @ mixed).matrix, torch.eye(3).double().expand(3, 3, 3))
    assert mixed.to(torch.float32)[0].matrix.dtype == torch.float32
