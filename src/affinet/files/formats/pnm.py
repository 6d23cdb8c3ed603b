"""PBM, PGM and PPM."""

from PIL import PpmImagePlugin

from affinet.files.formats.pillow import PillowFormat


class Pnm(PillowFormat):
    name = "PNM"
    suffixes = (".pnm", ".pbm", ".pgm", ".ppm")
    signature = rb"P[1-6f]\s"
    opener = PpmImagePlugin.PpmImageFile
