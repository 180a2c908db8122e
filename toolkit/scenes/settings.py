"""The config sections that say where a capture is, and how it is prepared."""

from collections.abc import Container
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from toolkit.training.settings import AbsolutePath, Adjustable, OneOrMore, Settings

Ignorable = Literal[
    "prior_depth",
    "prior_normal",
    "prior_mask",
    "sensor_depth",
    "depth_confidence",
    "object_mask",
    "pixel_mask",
    "points",
    "bounds",
]


class PriorSettings(Settings):
    correct: bool = True
    """Give depth priors their scale from triangulated points, and bend them until the views agree."""
    adjust_poses: bool = True
    """Refine the poses by bundle adjustment, if that makes the photos or the depth maps agree better."""


class StereoSettings(Settings):
    enabled: bool = True
    """Find depth by matching the photos, if fusion is enabled."""
    gaps: bool = True
    """With sensor depth too, for the pixels that it lacks."""
    megapixels: PositiveFloat = 12
    """All photos together are shrunk to this for stereo, but none below 320 pixels. Its time and memory follow."""
    neighbours: Annotated[int, Field(ge=1, le=32)] = 8
    """How many other photos each is matched with. More help with blur and noise, and take longer."""
    planes: bool = True
    """Fill bare walls and floors with planes between matched pixels, where there are no depth priors."""


class FusionSettings(Settings):
    enabled: bool = True
    """Start the SDF from the fused depth of a sensor, stereo or priors. false starts from a sphere, as published."""
    thin_parts: bool = True
    """Add legs and poles that the photos show and the depth lacks to the fused start."""
    planes: bool = True
    """Flatten walls, floors and table tops, continue them where nothing was measured, and bridge black gaps."""
    cell_size: PositiveFloat | None = None
    """The side of a cell in the input's units; by default as fine as the depth supports, within max_cells."""
    max_cells: Annotated[int, Field(ge=1000, le=20_000_000)] = 300_000
    """About how many cells may cover the surface. Memory, meshing time and the mesh's faces grow with them."""


class SceneSettings(Settings):
    path: Adjustable[AbsolutePath | None] = None
    """A folder, zip or camera file in a format of docs/scenes.md, or a video; by default the built-in room."""
    images: Adjustable[AbsolutePath | None] = None
    """The folder of the photos for COLMAP's or Metashape's cameras; by default the project's images/."""
    held_out: NonNegativeInt = 2
    """How many frames are held out for previews and PSNR, evenly spaced; from the val or test split if there is one."""
    frames: tuple[NonNegativeInt, ...] = ()
    """Train on these frames alone, counted from 0 among the training split's, as in [0, 4, 9]."""
    every: PositiveInt | None = None
    """Use one frame in so many; by default all, one in 10 of a whole ScanNet video, or up to 300 of a recording."""
    downscale: Annotated[float, Field(ge=1)] | None = None
    """Divide the photos' sides by this; by default by a whole number that follows side and max_megapixels."""
    side: Annotated[int, Field(ge=16)] | None = 1000
    """Larger photos are shrunk as far as leaves their longer side this long. Textures do not shrink them."""
    max_megapixels: PositiveFloat = 128
    """Limit on the pixels of all frames together. One takes 7 bytes on the training device, or 18 with priors."""
    ignore: tuple[Ignorable, ...] = ()
    """Inputs to do without: prior_depth, prior_normal, prior_mask, sensor_depth, depth_confidence, object_mask,
    pixel_mask, points, bounds."""
    maps: OneOrMore[Annotated[str, Field(pattern=r"^\w+$")]] = ()
    """Folders of further per-pixel maps, with a PNG or .npy named like each photo. Rays carry them in `maps`."""
    drop_outliers: bool = True
    """Leave out frames whose camera lies far from all others, and depth or sparse points far behind the rest."""
    max_depth: PositiveFloat | None = None
    """Leave out sensor depth beyond this, in the input's units; by default chosen from the data if drop_outliers."""
    object_masks: bool = False
    """COLMAP's and nerfstudio's masks outline the object. Otherwise they mark pixels to ignore."""
    mode: Literal["auto", "room", "object"] = "auto"
    """The kind of scene: room (seen from within), object (seen from around it), or auto, which goes by the cameras."""
    bounds_scale: PositiveFloat = 1.0
    """Factor on the sides of the box that is reconstructed."""
    collider: Literal["auto", "box", "sphere"] = "auto"
    """Rays end at the box, or at the sphere within its cube; auto is what the scene declares, or else the box."""
    crop: Literal["auto", "none", "replica", "tnt", "dtu", "dtu-padded"] = "auto"
    """How MonoSDF cropped the images of a cameras.npz: none, replica, tnt, dtu, dtu-padded, or auto."""
    priors: PriorSettings = PriorSettings()
    stereo: StereoSettings = StereoSettings()
    fusion: FusionSettings = FusionSettings()

    def uses_stereo(self, maps: Container[str]) -> bool:
        """For a scene with these maps. Priors that are to stay uncorrected are not replaced either."""
        wanted = self.stereo.enabled and self.fusion.enabled and "sensor_depth" not in maps
        return wanted and (self.priors.correct or "prior_depth" not in maps)


class PrepareSettings(Settings):
    frames: Annotated[int, Field(ge=3)] = 150
    """The most frames to take from a video or a folder of photos."""
    longest_side: Annotated[int, Field(ge=64)] = 1280
    """Frames whose longer side exceeds this many pixels are shrunk to it."""
    depth_model: str | None = "depth-anything/Depth-Anything-V2-Small-hf"
    """A transformers depth model, by hub name or folder. With null, or if the default fails to load, none acts."""
    depth_output: Literal["auto", "disparity", "depth"] = "auto"
    """What the depth model predicts: disparity, depth, or auto, which goes by the scene's points or its config."""
    normal_model: str | None = None
    """A transformers normal model; by default normals are derived from the predicted depth."""
