"""torch.export takes seconds for each hundred operations, so its tests use a stand-in."""

import pytest
import torch
from moment_canonicalizer import posed
from torch import nn
from torch.testing import assert_close

import affinet as an
from affinet.canonical import Canonicalizer, CentreCrop, DetPooling, Whitening
from affinet.data.protocols import warp_digits
from affinet.data.sample import sample_digits
from affinet.models.pose_net import PoseNet


class Shrink(an.BaseCanonicalizer):
    """A canonicalizer in a few operations: it rotates, and shrinks bright images more."""

    def __init__(self):
        super().__init__(size=(16, 20))

    def propose(self, images, count):
        level = images.mean((1, 2, 3))
        top = torch.tensor([[0.4, 0.1, -9], [-0.1, 0.4, 1]])
        matrix = torch.cat(
            [top / (1 + level[:, None, None]), torch.eye(3)[2:].expand(images.shape[0], 1, 3)], 1
        )
        region = torch.tensor([[-0.5, -0.5], [19.5, -0.5], [19.5, 15.5], [-0.5, 15.5]])
        return [an.canonical.Proposal(matrix, level, region, fill=0 * images[:, :, 0, 0])]


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


@pytest.fixture
def images():
    return (255 * posed((10.0, 70.0, 130.0, 200.0, 290.0))[0]).round().byte()


def test_a_wrapped_model_runs_in_onnxruntime_on_any_batch(onnxruntime, images, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 2, 2, 2), nn.BatchNorm2d(2))
    robust = an.Canonicalized(Shrink().eval(), model, mean=0.5)
    written = an.export(robust, tmp_path / "new folder" / "robust.onnx", images[:1])
    assert written.outputs == ("output",)
    assert written.difference < 1e-4
    assert (model.training, robust.canon.training) == (True, False)
    assert list(written.path.parent.iterdir()) == [written.path]
    (got,) = onnxruntime.InferenceSession(written.path).run(None, {"images": images.numpy()})
    assert_close(torch.tensor(got), robust.eval()(images), atol=1e-4, rtol=0)


@pytest.fixture
def quickly(monkeypatch):
    """The way through torch.export would hide a trace that has stopped working."""
    monkeypatch.setattr(torch.export, "export", None)


def test_the_shipped_digits_models_run_in_onnxruntime(onnxruntime, quickly, tmp_path):
    images, _ = warp_digits(sample_digits()[0], generator=torch.Generator().manual_seed(0))
    robust = an.Canonicalized(an.load("digits"), an.load("digits-classifier"))
    written = an.export(robust, tmp_path / "robust.onnx", images[:8])
    (got,) = onnxruntime.InferenceSession(written.path).run(None, {"images": images.numpy()})
    with torch.no_grad():
        assert torch.equal(torch.tensor(got).argmax(1), robust(images).argmax(1))


def small(centring):
    return Canonicalizer(PoseNet(1, widths=[2, 3], depths=[1, 1]), centring, size=12).eval()


@pytest.mark.parametrize("centring", [Whitening(12), CentreCrop(12, 1)], ids=["whiten", "crop"])
def test_a_pose_takes_any_image_size_at_opset_17(onnxruntime, images, centring, tmp_path):
    canon = small(centring)
    written = an.export(canon, tmp_path / "pose.onnx", images[:2], pose_only=True, opset=17)
    assert written.outputs == ("matrix", "confidence", "valid", "angle", "changed")
    assert pytest.importorskip("onnx").load(written.path).opset_import[0].version == 17
    session = onnxruntime.InferenceSession(written.path)
    for size in (31, 90), (200, 57):
        resized = nn.functional.interpolate(images, size, mode="bilinear")
        matrix, *_ = session.run(None, {"images": resized.numpy()})
        assert_close(torch.tensor(matrix), canon.estimate(resized).matrix, atol=0.02, rtol=2e-3)


@pytest.mark.parametrize("opset", [17, 20])
def test_a_canonicalizer_gives_its_view(onnxruntime, quickly, images, opset, tmp_path):
    canon = small(Whitening(12))
    written = an.export(canon, tmp_path / "view.onnx", images[:2], opset=opset)
    session = onnxruntime.InferenceSession(written.path)
    (image,) = session.run(["image"], {"images": images.numpy()})
    assert_close(torch.tensor(image), canon(images).image, atol=5e-3, rtol=0)


class Branching(nn.Module):
    def forward(self, images):
        return images if images.sum() > 0 else -images


class Spectrum(nn.Module):
    def forward(self, images):
        return torch.fft.fft(images).abs()


def test_a_branch_on_values_is_not_fixed_in_silence(onnxruntime, tmp_path):
    with pytest.raises(Exception, match="data-dependent"):
        an.export(Branching(), tmp_path / "a.onnx", torch.ones(2, 1, 2, 2))
    with pytest.warns(UserWarning, match="fixed a choice at .*test_export"):
        an.export(Branching(), tmp_path / "a.onnx", torch.ones(2, 1, 2, 2), opset=17)


def test_what_cannot_be_traced_goes_through_torch_export(onnxruntime, tmp_path):
    assert an.export(Spectrum(), tmp_path / "a.onnx", torch.rand(2, 1, 4, 4)).difference < 1e-5


@pytest.mark.parametrize("options", [{"pose_only": True}, {"opset": 16}])
def test_options_that_cannot_be_met_are_refused(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        an.export(nn.ReLU(), tmp_path / "a.onnx", torch.zeros(1, 1, 2, 2), **options)


def test_plain_torch_export_of_a_canonicalizer_gives_a_view():
    torch.manual_seed(0)
    canon = Canonicalizer(PoseNet(1, widths=[2], depths=[1]), CentreCrop(8, 1), DetPooling()).eval()
    images = posed()[0]
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(canon, (images[:2],), dynamic_shapes=batch)
    got, expected = program.module()(images), canon(images)
    assert isinstance(got, an.View)
    assert_close(got.transform.matrix, expected.transform.matrix, atol=1e-3, rtol=1e-3)
    assert_close(got.restore(got.image), expected.restore(expected.image), atol=1e-3, rtol=0)


class Brighten(nn.Module):
    def forward(self, images):
        matrix = torch.eye(3).expand(images.shape[0], 3, 3)
        level = images.mean((1, 2, 3))
        transform = an.Transform(matrix, images.shape[2:], images.shape[2:])
        return an.View(images + 1, transform, level, level > 0, -level, level > 1)


def test_a_saved_view_is_a_dict_of_plain_tensors(tmp_path):
    images = posed()[0]
    written = an.export(Brighten(), tmp_path / "view.pt2", images[:1])
    assert written.outputs == ("image", "matrix", "confidence", "valid", "angle", "changed")
    program = torch.export.load(written.path)
    assert program.example_inputs is None
    assert_close(program.module()(images)["image"], images + 1)


def test_plain_onnx_export_flattens_a_view(onnxruntime):
    images = posed()[0]
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(
        Brighten().eval(), (images[:2],), dynamic_shapes=batch, verbose=False
    )
    image, matrix, *others = program(images)
    assert_close((image, matrix), (images + 1, torch.eye(3).expand(3, 3, 3)))
    assert len(others) == 4


class Unfaithful(nn.Module):
    def forward(self, images):
        return images + torch.compiler.is_exporting()


def test_a_file_that_fails_its_check_replaces_nothing(tmp_path):
    path = tmp_path / "model.pt2"
    an.export(nn.ReLU(), path, torch.zeros(2, 1, 2, 2), check=False)
    earlier = path.read_bytes()
    with pytest.raises(RuntimeError, match="nothing was written"):
        an.export(Unfaithful(), path, torch.zeros(2, 1, 2, 2))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == earlier
    assert an.export(Unfaithful(), path, torch.zeros(2, 1, 2, 2), check=False).difference is None


@pytest.mark.parametrize("name", ["a.onnx", "a.pt2"])
@pytest.mark.parametrize("other", ["notes", "a model"])
def test_only_an_earlier_export_is_replaced_unless_asked(onnxruntime, tmp_path, name, other):
    path, example = tmp_path / name, torch.zeros(2, 1, 2, 2)
    if other == "notes":
        path.write_text("a week of work")
    elif name == "a.onnx":
        torch.onnx.export(nn.Tanh().eval(), (example,), path, input_names=["images"], verbose=False)
    else:
        torch.export.save(torch.export.export(nn.Tanh(), (example,)), path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        an.export(nn.ReLU(), path, example)
    assert path.read_bytes() == before
    an.export(nn.ReLU(), path, example, overwrite=True)
    first = path.read_bytes()
    an.export(nn.Sigmoid(), path, example)
    assert before != first != path.read_bytes()


def test_a_file_that_appears_during_the_export_is_kept(onnxruntime, tmp_path):
    path, module = tmp_path / "a.onnx", nn.ReLU()
    module.register_forward_hook(lambda *_: path.write_text("a week of work") and None)
    with pytest.raises(FileExistsError):
        an.export(module, path, torch.zeros(2, 1, 2, 2))
    assert path.read_text() == "a week of work"


@pytest.mark.parametrize(
    ("module", "name", "shape", "words"),
    [
        (nn.Identity(), "model.pt", (1, 1, 4, 4), r"\.onnx or \.pt2"),
        (nn.Identity(), "model.pt2", (1, 4, 4), r"\(B, C, H, W\)"),
        (nn.Identity(), "model.pt2", (0, 1, 4, 4), "one image or more"),
        (torch.relu, "model.pt2", (1, 1, 4, 4), "Module"),
    ],
)
def test_bad_arguments_are_refused_before_tracing(tmp_path, module, name, shape, words):
    with pytest.raises((TypeError, ValueError), match=words):
        an.export(module, tmp_path / name, torch.zeros(shape))
    assert not list(tmp_path.iterdir())
