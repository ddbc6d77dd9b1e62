"""A first-person camera. controls.js turns mouse, touch and keyboard events into its `Motion`."""

from typing import NamedTuple

import torch
from torch import Tensor

from camera import axis_angle_to_matrix, build_pose

MAX_PITCH = 1.4  # in radians


class Motion(NamedTuple):
    """A relative camera move. Angles are in radians, and distances in scene depths."""

    yaw: float = 0.0  # to the right
    pitch: float = 0.0  # up
    right: float = 0.0
    down: float = 0.0
    forward: float = 0.0  # level, whatever the pitch
    dolly: float = 0.0  # along the optical axis


class FirstPersonCamera(NamedTuple):
    """A pose without roll, relative to the input view `origin` (a c2w). `position` is in scene depths."""

    origin: Tensor
    position: Tensor = torch.zeros(3, dtype=torch.float64)
    yaw: float = 0.0
    pitch: float = 0.0

    def compute_c2w(self, scene_depth: float) -> Tensor:
        return self.origin @ build_pose(_compute_rotation(self.yaw, self.pitch), self.position * scene_depth)

    def apply_motion(self, motion: Motion) -> "FirstPersonCamera":
        yaw = self.yaw + motion.yaw
        pitch = min(max(self.pitch + motion.pitch, -MAX_PITCH), MAX_PITCH)
        translation = _compute_rotation(yaw, 0) @ self.position.new_tensor([motion.right, motion.down, motion.forward])
        translation += motion.dolly * _compute_rotation(yaw, pitch)[:, 2]
        return FirstPersonCamera(self.origin, self.position + translation, yaw, pitch)


def _compute_rotation(yaw: float, pitch: float) -> Tensor:
    rotations = axis_angle_to_matrix(torch.tensor([[0, yaw, 0], [pitch, 0, 0]], dtype=torch.float64))
    return rotations[0] @ rotations[1]
