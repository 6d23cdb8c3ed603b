import dataclasses
import json
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from affinet import InvarLayer, convert
from affinet.testing import equivariance_error, warp_matrix

SMALL = torch.zeros(1, 2, 16, 16)
CONVOLUTIONS = {
    "same": nn.Conv2d(2, 3, 3, padding=1),
    "same by name, even": nn.Conv2d(2, 3, 4, padding="same"),
    "strided": nn.Conv2d(2, 3, 7, 2, 3),
    "unpadded": nn.Conv2d(2, 3, 5, padding="valid"),
    "unpadded, strided": nn.Conv2d(2, 3, 3, 3),
    "overpadded": nn.Conv2d(2, 3, 3, padding=3),
    "dilated": nn.Conv2d(2, 3, 3, padding=1, dilation=2),
    "grouped": nn.Conv2d(2, 4, 3, padding=1, groups=2),
    "even": nn.Conv2d(2, 3, 4, 2, 1),
    "oblong": nn.Conv2d(2, 3, (1, 4), (2, 1)),
    "transposed": nn.ConvTranspose2d(2, 3, 2, 2),
    "transposed, odd": nn.ConvTranspose2d(2, 3, 3, 2, 1),
    "transposed, padded": nn.ConvTranspose2d(2, 3, 3, (3, 2), 1, output_padding=1, dilation=2),
}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 8, 3, padding=1)
        self.up, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skip = self.down(x).relu()
        deep = self.bottom(functional.max_pool2d(skip, 2)).relu()
        return self.out(torch.cat([self.up(deep, output_size=skip.shape), skip], 1))


class Then(nn.Module):
    def __init__(self, operation):
        super().__init__()
        self.conv, self.operation = nn.Conv2d(2, 4, 3, padding=1), operation

    def forward(self, x):
        return self.operation(self.conv(x))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def kinds(net):
    return {(found.module, found.kind) for found in net.conversion.breaks}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_shapes_stay_on_every_size_and_quarter_turns_are_exact(name):
    conv = CONVOLUTIONS[name]
    layer = convert(conv, example=SMALL)
    for size in [(5, 6), (7, 8), (9, 10), (12, 11)]:
        x = torch.rand(1, 2, *size)
        assert layer(x).shape == conv(x).shape
        turns = 1 if conv.stride[0] == conv.stride[1] else 2
        turned = layer(x.rot90(turns, (2, 3)))
        torch.testing.assert_close(turned, layer(x).rot90(turns, (2, 3)), atol=1e-4, rtol=0)


def test_a_converted_cnn_commutes_with_a_shear_and_the_original_does_not():
    cnn = nn.Sequential(nn.Conv2d(4, 8, 5), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 4, 1))
    cnn[0].weight.data -= cnn[0].weight.data.mean((2, 3), keepdim=True)
    warp = warp_matrix(angle=30, shear=0.4)
    assert equivariance_error(convert(cnn), warp) < 0.05
    assert equivariance_error(cnn, warp) > 0.3


def test_a_unet_keeps_its_shapes_and_trains():
    net, x = convert(UNet(), "similarity", example=SMALL), torch.rand(2, 2, 13, 16)
    assert [one.module for one in net.conversion.replaced] == ["down", "bottom", "up"]
    assert not net.conversion.breaks
    assert net(x).shape == UNet()(x).shape
    net(x).square().sum().backward()
    assert all(weight.grad.any() for weight in net.parameters())


def test_the_original_dtype_modes_sharing_and_other_weights_are_kept():
    conv = nn.Conv2d(2, 2, 3, padding=1)
    cnn = nn.Sequential(conv, nn.BatchNorm2d(2), conv, nn.Conv2d(2, 2, 1)).double()
    conv.eval()
    net = convert(cnn, "rotation", reflections=True, hidden=5)
    assert cnn[0] is conv
    assert isinstance(net[0], InvarLayer)
    assert net[0] is net[2]
    assert (str(net[0].group), net[0].first.out_channels) == ("rotation with reflections", 5)
    assert [part.training for part in net] == [False, True, False, True]
    assert {weight.dtype for weight in net.parameters()} == {torch.float64}
    assert net[1].num_batches_tracked == 0
    assert torch.equal(net[3].weight, cnn[3].weight)
    assert net[3].weight is not cnn[3].weight
    assert all(weight.is_meta for weight in convert(cnn.to("meta"), example=None).parameters())


def test_the_report_prints_pickles_and_becomes_json():
    net = pickle.loads(pickle.dumps(convert(Then(nn.Flatten()))))
    assert "flatten in operation" in str(net.conversion)
    report = json.loads(json.dumps(dataclasses.asdict(net.conversion)))
    assert report["parameters"] == [76, 60]
    assert report["replaced"][0]["before"] == "Conv2d(3 x 3)"


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        (lambda x: x.view(len(x), -1), "flatten"),
        (lambda x: x[:, :, ::2, ::2], "strided-shortcut"),
        (lambda x: x.mean([-1, -2]), "mean-pooling"),
        (lambda x: functional.avg_pool2d(x, x.shape[2:]), "mean-pooling"),
        (lambda x: functional.max_pool2d(x, 3, stride=2, padding=1), "off-centre-pooling"),
        (lambda x: functional.avg_pool2d(x, (2, 1)), "uneven-stride"),
        (lambda x: functional.adaptive_max_pool2d(x, 4), "grid-pooling"),
        (lambda x: functional.pad(x, [0, 1, 0, 1]), "off-centre-padding"),
        (lambda x: functional.group_norm(x, 2), "image-statistics"),
        (lambda x: functional.pixel_shuffle(x, 2), "pixel-shuffle"),
        (lambda x: functional.conv2d(x, torch.ones(1, 4, 3, 3)), "convolution"),
        (lambda x: x.reshape(1, 4, 5), "not-inspected"),
        (lambda x: functional.max_pool2d(x, 2)[:, ::2].mean(1, keepdim=True), None),
        (lambda x: functional.adaptive_max_pool2d(x, 1).flatten(1), None),
    ],
)
def test_breaks_are_found_inside_forward(operation, kind):
    assert kinds(convert(Then(operation))) == ({("", kind)} if kind else set())


def test_a_mean_is_no_break_for_a_group_that_keeps_areas():
    assert not kinds(convert(Then(nn.AdaptiveAvgPool2d(1)), "equiaffine"))


def test_torchvision_resnet_and_vgg_report_their_breaks():
    vision = pytest.importorskip("torchvision.models")
    x = torch.rand(1, 3, 32, 32)
    net = convert(vision.resnet18(num_classes=7).eval(), example=torch.zeros(1, 3, 64, 64))
    assert net(x).shape == (1, 7)
    assert len(net.conversion.replaced) == 17
    shortcuts = {(f"layer{stage}.0.downsample.0", "strided-shortcut") for stage in (2, 3, 4)}
    assert kinds(net) == {
        *shortcuts,
        ("maxpool", "off-centre-pooling"),
        ("avgpool", "mean-pooling"),
    }

    with torch.device("meta"):
        vgg = vision.vgg11()
    vgg.features, vgg.classifier = vision.vgg.make_layers([4, "M", 8, "M"]), nn.Linear(392, 7)
    net = convert(vgg, example=x)
    assert net(x).shape == (1, 7)
    assert kinds(net) == {("avgpool", "grid-pooling"), ("", "flatten")}


def test_timm_resnets_and_convolutions_that_pad_themselves_keep_their_shapes():
    timm = pytest.importorskip("timm")
    cnn, x = timm.create_model("test_resnet").eval(), torch.rand(1, 3, 45, 38)
    assert convert(cnn, example=x).forward_features(x).shape == cnn.forward_features(x).shape
    assert isinstance(convert(timm.layers.Conv2dSame(3, 4, 3, 2), example=x), InvarLayer)
    unpadded = timm.layers.StdConv2d(3, 4, 4, 3, padding=0)
    assert convert(unpadded, example=x)(x).shape == unpadded(x).shape


def test_what_cannot_be_converted_is_explained():
    with pytest.raises(TypeError, match="got dict"):
        convert({})
    with pytest.raises(ValueError, match="has no Conv2d"):
        convert(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="run it once"):
        convert(nn.LazyConv2d(2, 3))
    with pytest.raises(ValueError, match="smaller than the kernel"):
        convert(nn.Conv2d(2, 2, 5))(torch.rand(1, 2, 4, 9))
