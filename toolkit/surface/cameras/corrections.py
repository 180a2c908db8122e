"""Small learned corrections to each training image's pose and exposure. B images, R rays per image."""

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.scenes.scene import Scene
from toolkit.surface.cameras.rays import Rays, rotate


class CameraCorrections(nn.Module):
    """Each kind has a zero mean over the images, so the scene keeps its place and colours."""

    def __init__(self, images: int, poses: bool, exposures: bool) -> None:
        super().__init__()
        self.pose_changes = (
            nn.Parameter(torch.zeros(images, 6)) if poses else None
        )  # a rotation vector, and a translation
        self.log_gains = nn.Parameter(torch.zeros(images, 3)) if exposures else None

    def move(self, rays: Rays, active: bool = True) -> Rays:
        """The rays from the corrected poses. Unless `active`, the corrections get a zero gradient."""
        if self.pose_changes is None or rays.images is None:
            return rays
        turned, shifts = _motions(self.pose_changes, rays.images, active)
        return rays._replace(
            rotations=rotate(turned, rays.rotations.mT).mT,
            origins=rays.origins + shifts[:, None],
            directions=rotate(turned, rays.directions),
            prior_normal=None if rays.prior_normal is None else rotate(turned, rays.prior_normal),
        )

    def poses(self, given: Tensor, images: Tensor, active: bool = True) -> Tensor:
        """Those (B, 3, 4) from which `move` casts the rays of images (B,), for all images' `given` ones (I, 4, 4)."""
        poses = given[images, :3]
        if self.pose_changes is None:
            return poses
        turned, shifts = _motions(self.pose_changes, images, active)
        return torch.cat([rotate(turned, poses[..., :3].mT).mT, poses[..., 3:] + shifts[..., None]], -1)

    @torch.no_grad()
    def applied(self, scene: Scene) -> Scene:
        """The scene with the poses that `move` gives its training frames. The others follow their neighbours."""
        from toolkit.scenes.poses import poses_of, with_poses  # --help does not need SciPy

        if self.pose_changes is None:
            return scene
        turns, shifts = (self.pose_changes - self.pose_changes.mean(0)).cpu().double().split(3, -1)
        poses = poses_of(scene.training_frames).astype(np.float64)
        poses[:, :3, :3] = _rotation_matrices(turns).numpy() @ poses[:, :3, :3]
        poses[:, :3, 3] += shifts.numpy()
        return with_poses(scene, poses)

    def expose(self, rgb: Tensor, images: Tensor | None) -> Tensor:
        """Colours (B, R, 3) as these images would show them."""
        if self.log_gains is None or images is None:
            return rgb
        return rgb * _centred(self.log_gains, images).exp()[:, None]


def _centred(values: Tensor, images: Tensor) -> Tensor:
    return values[images] - values.mean(0)


def _motions(pose_changes: Tensor, images: Tensor, active: bool) -> tuple[Tensor, Tensor]:
    changes = _centred(pose_changes, images)
    turns, shifts = (changes if active else changes.detach() + 0 * changes).split(3, -1)
    return _rotation_matrices(turns), shifts


def _rotation_matrices(turns: Tensor) -> Tensor:
    """(B, 3) to (B, 3, 3) by the Cayley map, which unlike the exponential has no singular formula at zero."""
    half, identity = turns[:, None] / 2, torch.eye(3, dtype=turns.dtype, device=turns.device)
    once = torch.linalg.cross(half, identity[None])  # (B, axis, 3)
    return (identity + 2 * (once + torch.linalg.cross(half, once)) / (1 + half.square().sum(-1, keepdim=True))).mT
