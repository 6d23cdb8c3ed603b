"""Two steps of training for each kind of model."""

import shutil
from pathlib import Path

import matplotlib
from part_frames import BRACKET, drawn, pose
from photo_scenes import TINY_BACKBONE, landscapes

import affinet as an

KINDS = ["whiten", "crop", "reference", "photos", "text"]


def fit_two_steps(kind, digits, folder, **options):
    options |= {"steps": 2, "quiet": True, "resume": folder / "state"}
    if kind == "reference":
        return an.fit_reference(drawn((BRACKET, pose())), "affine", **options)
    if kind == "photos":
        backbone = shutil.copytree(TINY_BACKBONE, folder / "backbone")
        return an.fit(landscapes(2), backbone=backbone, **options)
    if kind == "text":
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSerif.ttf"), folder)
        return an.fit_text(folder, batch_size=4, **options)
    return an.fit(digits[:9], centring=kind, working_size=8, batch_size=4, **options)
