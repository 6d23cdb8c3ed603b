"""From the poses of a batch of photos to one proposal."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from affinet.canonical.proposal import Proposal
from affinet.geometry.canvas import expanded_region
from affinet.pages.corrections import batched
from affinet.pages.perspective.framing import region_around
from affinet.pages.perspective.search import Pose


def batched_poses(poses: list[Pose], fill: Tensor, size: tuple[int, int]) -> Proposal:
    plain = batched([pose.found for pose in poses], fill)
    matrix, corners = plain.matrix.clone(), plain.matrix.new_full((len(poses), 4, 2), torch.nan)
    region = expanded_region(matrix, size)
    for index, pose in enumerate(poses):
        if pose.corners is not None:
            corners[index] = torch.from_numpy(pose.corners)
        if pose.matrix is not None:
            matrix[index] = torch.from_numpy(pose.matrix)
            region[index] = region_around(pose.matrix, np.asarray(pose.subject), size)
    rotation_only = [pose.matrix is None for pose in poses]
    return replace(
        plain,
        matrix=matrix,
        region=None if all(rotation_only) else region,
        corners=corners if fill.is_cpu else corners.to(fill),
        rotation_only=fill.new_tensor(rotation_only, dtype=torch.bool),
    )
