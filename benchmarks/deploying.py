"""The command's start-up, and ONNX export. Run it on an idle machine, with the `onnx` extra.

The canonicalizers are fitted for one step to 640 x 480 pictures, since weights change no time.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import onnx
import onnxruntime
import torch
from speed import Row, hardware, milliseconds, print_table

import affinet as an


def start_up(folder: Path) -> Iterator[Row]:
    """Whole processes, in seconds. The page is A4 at 300 dpi, grey, and turned by 3 degrees."""
    page = an.data.render_page("prose", 300).image.convert("L")
    page.rotate(3, resample=3, fillcolor=page.getpixel((99, 99))).save(folder / "page.jpg")
    straighten = ["-m", "affinet", "straighten", folder / "page.jpg", "--model", "text"]
    commands = {
        "`import torch`": ["-c", "import torch"],
        "`affinet straighten --estimate-only`": [*straighten, "--estimate-only"],
        "`affinet straighten -o`": [*straighten, "-o", folder / "out", "--overwrite"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    times = milliseconds([partial(run, [sys.executable, *one]) for one in commands.values()], 15)
    yield "Command", "Seconds", "Beyond `import torch`"
    for name, time in zip(commands, times, strict=True):
        yield name, f"{time / 1000:.2f}", f"{(time - times[0]) / 1000:.2f}"


def exports(folder: Path) -> Iterator[Row]:
    """Export with its check, in seconds; and the pose of one picture, in ms."""
    pictures = torch.zeros(12, 3, 480, 640)
    digits = an.data.sample_digits()[0][:12].repeat_interleave(12, 2).repeat_interleave(12, 3)
    pictures[..., 72:408, 152:488] = digits / 255 * torch.tensor([1, 0.6, 0.2])[:, None, None]
    yield "Centring", "Export", "Pose only", "Its nodes", "onnxruntime", "`estimate`", "Ratio"
    for centring in "whiten", "crop":
        canon = an.fit(pictures, steps=1, batch_size=4, centring=centring, quiet=True)
        path, seconds = folder / "canon.onnx", []
        for pose_only in False, True:
            start = perf_counter()
            an.export(canon, path, pictures[:2], pose_only=pose_only)
            seconds.append(perf_counter() - start)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise spin while torch has its turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options)
        rivals = [
            partial(session.run, None, {"images": pictures[:1].numpy()}),
            torch.no_grad()(partial(canon.estimate, pictures[:1])),
        ]
        theirs, ours = milliseconds(rivals, 2)
        nodes = len(onnx.load(path).graph.node)
        yield centring, *seconds, nodes, theirs, ours, f"{theirs / ours:.2f}"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This model is not worth using")
    print(f"{hardware('cpu')}; torch {torch.__version__}; onnxruntime {onnxruntime.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for table in start_up, exports:
            print(f"\n{table.__doc__}\n")
            print_table(table(Path(scratch)))
