"""Config sections of the verbs that come before and after training."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from toolkit.training.settings import AbsolutePath, Settings


class PrepareSettings(Settings):
    frames: Annotated[int, Field(ge=3)] = 150
    """The most frames to take from a video or a folder of photos."""
    longest_side: Annotated[int, Field(ge=64)] = 1280
    """Frames whose longer side exceeds this many pixels are shrunk to it."""
    depth_model: str | None = "depth-anything/Depth-Anything-V2-Small-hf"
    """A transformers depth model, by its name on the Hugging Face hub or its folder; null makes no depth priors."""
    depth_output: Literal["auto", "disparity", "depth"] = "auto"
    """What the depth model predicts: disparity, depth, or auto, which goes by its class and its config."""
    normal_model: str | None = None
    """A transformers normal model; by default normals are derived from the predicted depth."""


class RenderSettings(Settings):
    downscale: PositiveInt = 1
    """Divide the sides of the rendered held-out views by this."""
    video_frames: NonNegativeInt = 90
    """Frames of the fly-through, at 15 per second; 0 for none."""
    video_side: Annotated[int, Field(ge=16, le=8192)] = 320
    """The longer side of the fly-through's views, in pixels."""


class EvaluateSettings(Settings):
    reference: AbsolutePath | None = None
    """The true surface, as a mesh or a point cloud."""
    mesh: AbsolutePath | None = None
    """The mesh to score; by default mesh.ply in the run folder."""
    protocol: Literal["plain", "scannet", "replica", "scannetpp"] = "plain"
    """The benchmark whose culling and sampling apply: plain (the meshes as they are), scannet, replica or scannetpp."""
    cameras: AbsolutePath | None = None
    """For scannet and replica: a ScanNet export or Replica's traj.txt; by default the scene's own cameras."""
    threshold: PositiveFloat | None = None
    """The distance threshold of precision, recall and F-score; by default 0.05, or 0.025 for scannetpp."""
