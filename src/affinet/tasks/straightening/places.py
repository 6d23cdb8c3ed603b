"""Where the inputs come from and the results go: files, folders and the standard streams."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from affinet.canonical.options import OptionError
from affinet.io.finding import Inputs, format_named_by, gather_inputs, gather_others, is_special
from affinet.io.in_place import InPlace, real
from affinet.io.ledger import Settings
from affinet.io.output import Destination, OutputFile, OutputFolder
from affinet.io.streams import STREAM, StandardOutput, saved_standard_input
from affinet.store.replacing import check_folder
from affinet.tasks.straightening.overrides import Overrides
from affinet.tasks.straightening.settings import Place


class Places:
    """Only the string ``-`` is a stream, and only a string can end in a slash to mean a folder.

    Attributes:
        format: The name of the one that ``out`` is named after, if it is a file.
    """

    def __init__(
        self, sources: Sequence[Place], out: Place | None, in_place: bool, copy_others: bool
    ) -> None:
        self._sources, self._in_place, self._copy_others = sources, in_place, copy_others
        self._from_stream, self.to_stream = STREAM in sources, out == STREAM
        self._out = None if out is None or self.to_stream else Path(out)
        self.format = None
        if out is not None and os.path.basename(out) and not os.path.isdir(out):
            self.format = format_named_by(Path(out))
        self._folder = None if self.format else self._out
        self._scratch = Path()

    def check(self, apply: Place | None, instances: bool, is_remote: bool) -> None:
        has_one_output = self.to_stream or self.format is not None
        is_one_file = len(self._sources) == 1 and (
            self._from_stream or not os.path.isdir(self._sources[0])
        )
        if has_one_output and not is_one_file:
            what = "is standard output" if self.to_stream else "names a file"
            advice = "" if self.to_stream else f"; for a folder, write {self._out}/"
            raise OptionError(
                f"output {self._out or STREAM} {what}, so it needs a single input file{advice}"
            )
        if apply == STREAM and self._from_stream:
            raise OptionError("apply cannot read standard input, since that holds the image")
        if self._copy_others and self._folder is None:
            raise OptionError("copy_others needs an output folder")
        if instances and has_one_output:
            raise OptionError("instances needs an output folder, as each part gets a file")
        if self._in_place and self._from_stream:
            raise OptionError("in_place cannot replace standard input; -o - writes to the output")
        if is_remote and (self._from_stream or self.to_stream):
            raise ValueError("the workers of an executor cannot reach standard input or output")
        if self._out is not None:
            check_folder(self._folder or self._out.parent)

    @contextmanager
    def gathered(self) -> Iterator[tuple[Inputs, dict[Path, str]]]:
        """The inputs, and the name that each is reported under."""
        streams = self._from_stream or self.to_stream
        with (
            tempfile.TemporaryDirectory(prefix="affinet-")
            if streams
            else nullcontext("") as scratch
        ):
            self._scratch = Path(scratch)
            piped = saved_standard_input(self._scratch) if self._from_stream else None
            paths = [piped if piped and x == STREAM else Path(x) for x in self._sources]
            inputs = gather_inputs(paths, self._folder)
            names = {path: STREAM if path == piped else str(path) for path in inputs.images}
            if self._copy_others and self._folder:
                gather_others(inputs, [path for path in paths if path != piped], self._folder)
            if self._in_place:
                _keep_replaceable(inputs)
            yield inputs, names

    def destination(
        self, inputs: Inputs, settings: Settings, overwrite: bool, skip_done: bool, given: Overrides
    ) -> Destination | None:
        corrected = set(filter(given.of, inputs.images))
        if self._in_place:
            return InPlace(settings, inputs.images if skip_done else corrected)
        if self.to_stream:
            return StandardOutput(self._scratch)
        if self._out is None:
            return None
        if self._folder is None:
            return OutputFile(self._out, next(iter(inputs.images)), settings, overwrite, skip_done)
        return OutputFolder(
            self._folder, inputs, settings, overwrite, skip_done, corrected, self._copy_others
        )


def _keep_replaceable(inputs: Inputs) -> None:
    """A file that several links lead to is done once, and a pipe not at all."""
    first: dict[Path, Path] = {}
    for source in list(inputs.images):
        if is_special(source):
            inputs.problems[source] = f"{source}: only a regular file can be replaced"
        if is_special(source) or first.setdefault(real(source), source) != source:
            del inputs.images[source]
