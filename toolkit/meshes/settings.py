"""The config sections of meshing, of the asset and of scoring."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from toolkit.training.settings import AbsolutePath, ClearedBy, Settings

MAX_RESOLUTION = 8192


class MeshSettings(Settings):
    resolution: Annotated[int, Field(ge=8, le=MAX_RESOLUTION)] = 256
    """Marching cubes' resolution, as cells along the scene's longest side. Setting it clears cell_size."""
    cell_size: Annotated[PositiveFloat | Literal["auto"] | None, ClearedBy("resolution")] = "auto"
    """The side of those cells in the input's units. auto is fusion's cell; without one, or if null, resolution acts."""
    cull: bool = True
    """Keep only the faces that the photos or a plane support, and those that close enclosed holes."""
    guesses: bool = True
    """Keep faces where nothing was measured. A PLY or a GLB marks their vertices as guessed."""
    min_views: PositiveInt | None = None
    """How many cameras must see a face, with cull; by default 2 where stereo or priors were fused, and else 1."""
    components: PositiveInt | None = None
    """Keep only so many connected components of the mesh, the largest by area."""
    bounds_scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Mesh only this fraction of each side of the box, around its centre."""

    @model_validator(mode="before")
    @classmethod
    def _resolution_alone_acts(cls, values: Any) -> Any:
        return {"cell_size": None} | values if isinstance(values, dict) and "resolution" in values else values


class ExportSettings(Settings):
    faces: Annotated[int, Field(ge=100, le=2_000_000)] = 100_000
    """The most faces that the asset may have."""
    texture_size: Annotated[int, Field(ge=256, le=8192)] | None = 4096
    """The most pixels along a side of a GLB's or an OBJ's texture; null gives them vertex colours."""
    frame: Literal["upright", "input"] = "upright"
    """The asset's coordinates: upright (metres, +Y up, the floor at 0, the walls along the axes) or the input's."""
    up: tuple[float, float, float] | None = None
    """Up, in the input's coordinates; by default from the capture's gravity, or else from the floor and the walls."""
    known_length: tuple[PositiveFloat, PositiveFloat] | None = None
    """[a length as it is exported without this setting, its true length in metres], which corrects the scale."""
    metres_per_unit: PositiveFloat | None = None
    """The length of the input's unit: 1 if it is in metres, 0.001 for millimetres."""
    camera_height: PositiveFloat | None = None
    """The cameras' usual height above the floor in metres, which sets the scale."""
    crop: tuple[float, float, float, float, float, float] | None = None
    """Keep only this box of the upright coordinates: [x, y, z of its lowest corner, x, y, z of its highest]."""
    object: bool = False
    """Keep only the object that the cameras look at, without its ground."""
    crumb_cells: NonNegativeFloat = 10
    """Drop loose parts whose longest side is under so many of the mesh's cells."""
    unlit: bool = True
    """Tell a GLB's viewer to show the photos' colours as they are. false lets its own lights shade them."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.up is not None and not any(self.up):
            raise ValueError("up has no length. Give a direction, such as [0,0,1]")
        if self.crop and any(low >= high for low, high in zip(self.crop[:3], self.crop[3:], strict=True)):
            raise ValueError("crop is empty. Give the lowest x, y and z first, and then the highest")
        if self.metres_per_unit and self.camera_height:
            raise ValueError("metres_per_unit and camera_height each set the scale. Give one")
        return self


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
