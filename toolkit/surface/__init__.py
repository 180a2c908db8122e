"""Surface reconstruction from posed photos: scenes, fields, sampling, losses and meshes."""

from toolkit.surface.angle_map import AngleMap
from toolkit.surface.deflection import angle_between, angle_gate, deflect
from toolkit.surface.density import NeuSDensity, VolSDFDensity, composite, compositing_weights, unbias
from toolkit.surface.export import NoSurfaceError, export_mesh
from toolkit.surface.hash_grid import HashGrid
from toolkit.surface.heads import DeflectionField, RadianceField
from toolkit.surface.losses import eikonal_loss, normal_change, normal_error, relative_depth_loss, sensor_losses
from toolkit.surface.metrics import score_mesh
from toolkit.surface.previews import preview_views
from toolkit.surface.probes import probe
from toolkit.surface.rays import Rays
from toolkit.surface.rendering import Render
from toolkit.surface.sampling import CachedSampler
from toolkit.surface.scenes import load_scene
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.sdf import SignedDistanceField
from toolkit.surface.settings import (
    DensitySettings,
    GridSettings,
    HeadSettings,
    MeshSettings,
    SamplerSettings,
    SceneSettings,
    SdfSettings,
)
from toolkit.surface.views import Views

__all__ = [
    "AngleMap",
    "CachedSampler",
    "DeflectionField",
    "DensitySettings",
    "GridSettings",
    "HashGrid",
    "HeadSettings",
    "MeshSettings",
    "NeuSDensity",
    "NoSurfaceError",
    "RadianceField",
    "Rays",
    "Render",
    "SamplerSettings",
    "Scene",
    "SceneSettings",
    "SdfSettings",
    "SignedDistanceField",
    "Views",
    "VolSDFDensity",
    "angle_between",
    "angle_gate",
    "composite",
    "compositing_weights",
    "deflect",
    "eikonal_loss",
    "export_mesh",
    "load_scene",
    "normal_change",
    "normal_error",
    "preview_views",
    "probe",
    "relative_depth_loss",
    "score_mesh",
    "sensor_losses",
    "unbias",
]
