"""The names under which a result lists what a rewrite could not carry over."""

import re

PREVIEW = "embedded preview"
GAIN_MAP = "HDR gain map"
DEPTH_MAP = "depth map"
VIDEO = "motion video"
THERMAL = "thermal data"
FURTHER_IMAGE = "further image"
CREDENTIALS = "content credentials"
TRAILER = "data after the image"
REGION = "image region"
SUBJECT_AREA = "subject area"
COLOUR_SPACE = "colour space"
HDR_LEVELS = "HDR light levels"
DEPTH = "bits beyond 8 a sample"
GEOREFERENCE = "georeference"

_SIGNS = {
    GAIN_MAP: rb"hdr-gain-map|hdrgainmap|HDRGainMap|urn:iso:std:iso:ts:21496",
    DEPTH_MAP: rb"[dD]epth_?[mM]ap|depthData|hevc:2015:auxid:2|auxiliary:depth",
    VIDEO: rb"ftyp(?:mp4|iso|qt  )",
    "segmentation mask": rb":aux:\w*matte",
}


def recognised_in(content: bytes) -> list[str]:
    """The names of what a part of a file holds, as far as its bytes show."""
    return [name for name, sign in _SIGNS.items() if re.search(sign, content)]
