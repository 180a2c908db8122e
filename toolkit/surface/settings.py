"""Config sections whose keys are the arguments of this package's classes. The defaults are the fast path."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from toolkit.training.settings import AbsolutePath, Settings


class SceneSettings(Settings):
    path: AbsolutePath | None = None
    """A folder with meta_data.json or RGB-D frames; by default the built-in room."""
    held_out: NonNegativeInt = 2
    """Evenly spaced frames that are kept from training, for previews and PSNR."""


class GridSettings(Settings):
    levels: Annotated[int, Field(ge=1, le=32)] = 8
    """Resolutions, with two features each."""
    coarsest: Annotated[int, Field(ge=2)] = 16
    """Cells across the scene at the first level."""
    finest: Annotated[int, Field(ge=2, le=2**16)] = 256
    """Cells across the scene at the last level."""
    log2_rows: Annotated[int, Field(ge=3, le=26)] = 16
    """A level has at most 2 to this power table rows; finer levels are hashed."""
    interpolation: Literal["linear", "smoothstep"] = "linear"
    """linear, or the paper's smoothstep, whose slope vanishes at cell faces and so suits numerical gradients."""
    kernels: Literal["fused", "plain"] = "fused"
    """fused uses Numba on a CPU; plain is the PyTorch reference, which a GPU always uses."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.finest < self.coarsest:
            raise ValueError(f"finest={self.finest} must be at least coarsest={self.coarsest}")
        return self


class SdfSettings(Settings):
    width: PositiveInt = 64
    """Units per hidden layer."""
    depth: PositiveInt = 1
    """Hidden layers."""
    features: PositiveInt = 26
    """Values that the SDF passes to the radiance and deflection fields."""
    octaves: Annotated[int, Field(ge=0, le=16)] = 0
    """Octaves of sines and cosines beside the grid's features."""
    activation: Literal["relu", "softplus"] = "relu"
    """relu, or the paper's softplus, which is far slower on a CPU."""
    gradient: Literal["analytic", "4-tap", "6-tap"] = "analytic"
    """analytic, or finite differences with 4-tap or 6-tap."""


class HeadSettings(Settings):
    width: PositiveInt = 64
    """Units per hidden layer."""
    depth: PositiveInt = 1
    """Hidden layers."""
    code_size: NonNegativeInt = 8
    """Length of each training image's learned code; 0 for none."""


class SamplerSettings(Settings):
    queries: Annotated[int, Field(ge=4)] = 32
    """SDF evaluations per ray, without gradients, that place the samples."""
    samples: Annotated[int, Field(ge=6)] = 17
    """Shaded samples per ray."""
    cache_resolution: Annotated[int, Field(ge=4, le=512)] = 64
    """Cells across the coarse copy of the SDF that places the queries."""
    refresh_every: PositiveInt = 50
    """Steps between refreshes of that copy."""


class DensitySettings(Settings):
    kind: Literal["volsdf", "neus"] = "volsdf"
    """volsdf or neus."""
    beta: PositiveFloat = 0.1
    """The surface's blur at the start, where the scene spans 2: VolSDF's beta, or 1/s for NeuS."""
    final_beta: PositiveFloat | None = 0.004
    """The blur follows a fixed schedule to this value; null learns it."""
    schedule_power: PositiveFloat = 1.2
    """1/blur grows with progress to this power. Furniture that stands free can form only while the blur is wide."""


class MeshSettings(Settings):
    resolution: Annotated[int, Field(ge=8)] = 256
    """Cells along the scene's longest side."""
    cull: bool = True
    """Drop the faces that no camera saw."""
