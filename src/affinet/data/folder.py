"""A folder of image files as a dataset."""

import os
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from affinet.io.finding import find_images, warn_of
from affinet.io.reading import BrokenImage, read_picture
from affinet.pictures import to_tensor

__all__ = ["BrokenImage", "ImageFolder"]


class ImageFolder(Dataset[Tensor]):
    """The images at any depth under a folder, each read when it is asked for.

    An item is a file's first page: float ``(1 or 3, H, W)`` in [0, 1], of any size. A file that
    cannot be read raises :class:`BrokenImage`. A sub-folder that cannot be read is named in a
    warning, and the rest are used.

    Attributes:
        paths: The files, sorted.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(path)
        self._unread: list[Path] = []
        self.paths = find_images(self.root, self._leave_out)

    def _leave_out(self, path: Path, cause: str) -> None:
        self._unread.append(path)
        warn_of(path, cause)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return to_tensor(read_picture(self.paths[index]))

    def classes(self) -> dict[str, int]:
        """The class that each sub-folder stands for.

        Folders named by numbers, such as ``7`` or ``00012``, stand for those numbers. Otherwise
        classes count from 0 in the sorted order of the names, as in torchvision.
        """
        places = [path.relative_to(self.root).parts for path in self.paths]
        if loose := [place[0] for place in places if len(place) == 1]:
            raise ValueError(
                f"labels come from one sub-folder for each class, but {loose[0]} lies directly in "
                f"{self.root}; move it into its class's folder"
            )
        # A class that cannot be read keeps its place, or the later ones would get wrong labels.
        unread = {path.relative_to(self.root).parts[0] for path in self._unread}
        unread = {name for name in unread if os.path.isdir(self.root / name)}
        names = sorted({place[0] for place in places} | unread)
        if all(place[0].isdecimal() for place in places):
            return {name: int(name) for name in names if name.isdecimal()}
        return {name: rank for rank, name in enumerate(names)}

    def labels(self) -> list[int]:
        """Each file's class, from the sub-folder that it lies under."""
        classes = self.classes()
        return [classes[path.relative_to(self.root).parts[0]] for path in self.paths]
