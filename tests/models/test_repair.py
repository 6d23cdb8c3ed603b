import pytest
import torch
from torch import nn

from affinet import convert

OFF_CENTRE = {
    "max pool": nn.MaxPool2d(3, 2, 1),
    "even pool": nn.MaxPool2d(2),
    "ceiling pool": nn.MaxPool2d(3, 2, ceil_mode=True),
    "dilated pool": nn.MaxPool2d(2, 3, 1, 2),
    "average pool": nn.AvgPool2d(3, 2, 1),
    "subsampling": nn.MaxPool2d(1, 2),
    "shortcut": nn.Conv2d(2, 3, 1, 2),
    "padding": nn.ZeroPad2d((0, 1, 0, 1)),
}


def quarter_turn_error(net, x):
    with torch.no_grad():
        upright, turned = net(x), net(x.rot90(1, (2, 3)))
    expected = upright.rot90(1, (2, 3)) if upright.ndim == 4 else upright
    return (turned - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", OFF_CENTRE)
def test_a_repair_keeps_every_size_and_makes_quarter_turns_exact(name):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), OFF_CENTRE[name]).double()
    broken, mended = (convert(model, repair=repair) for repair in (False, True))
    images = [torch.rand(1, 2, side, side + 3, dtype=torch.float64) for side in range(6, 12)]
    assert [mended(x).shape for x in images] == [model(x).shape for x in images]
    assert max(quarter_turn_error(mended, x) for x in images) < 1e-10
    assert max(quarter_turn_error(broken, x) for x in images) > 1e-3
    assert [one.module for one in mended.conversion.repaired] == ["1"]
    assert not mended.conversion.breaks


def test_a_shortcut_keeps_its_weights_and_the_original_is_untouched():
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 3, 1, 2))
    flat = torch.rand(1, 2, 1, 1).expand(1, 2, 8, 8)
    torch.testing.assert_close(convert(model, repair=True)[1](flat), model[1](flat))
    assert model[1].stride == (2, 2)


def test_a_repaired_resnet_18_is_exact_under_a_quarter_turn():
    model = pytest.importorskip("torchvision.models").resnet18().double().eval()
    broken, mended = (convert(model, repair=repair) for repair in (False, True))
    assert not mended.conversion.breaks
    assert "Repaired:" in str(mended.conversion)
    for size in ((64, 64), (45, 70)):
        x = torch.rand(1, 3, *size, dtype=torch.float64)
        assert quarter_turn_error(mended, x) < 1e-8
        assert quarter_turn_error(broken, x) > 0.01


def test_what_forward_calls_as_a_function_is_still_listed():
    class Pools(nn.Sequential):
        def forward(self, x):
            return nn.functional.max_pool2d(super().forward(x), 3, 2, 1)

    net = convert(Pools(nn.Conv2d(2, 2, 3, padding=1)), repair=True)
    assert [found.kind for found in net.conversion.breaks] == ["off-centre-pooling"]
