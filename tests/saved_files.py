import json

from safetensors.torch import save_file


def write_version_1(path, tensors, header):
    """A checkpoint with no checksum, as the first release wrote them."""
    values = {key: json.dumps(value) for key, value in header.items()}
    save_file(tensors, path, {"format": "affinet", "format_version": "1", **values})
