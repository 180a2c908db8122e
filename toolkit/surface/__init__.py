"""Surface reconstruction from posed photos: scenes, fields, sampling, losses and meshes."""

from toolkit.surface.alignment import align_depth_priors
from toolkit.surface.angle_map import AngleMap
from toolkit.surface.background import make_background
from toolkit.surface.corrections import CameraCorrections
from toolkit.surface.deflection import angle_between, angle_gate, deflect
from toolkit.surface.density import NeuSDensity, VolSDFDensity, composite, compositing_weights, unbias
from toolkit.surface.evaluation import evaluate_mesh
from toolkit.surface.evaluation.scores import score_mesh
from toolkit.surface.export import NoSurfaceError, export_mesh
from toolkit.surface.hash_grid import HashGrid
from toolkit.surface.heads import DeflectionField, RadianceField
from toolkit.surface.inspection import inspect_scene
from toolkit.surface.landmarks import Landmarks
from toolkit.surface.losses import (
    eikonal_error,
    mask_error,
    normal_change,
    normal_error,
    relative_depth_loss,
    s3im_loss,
    sensor_errors,
)
from toolkit.surface.new_views import save_renders
from toolkit.surface.preparing import prepare_scene
from toolkit.surface.previews import preview_views
from toolkit.surface.probes import probe
from toolkit.surface.rays import Rays
from toolkit.surface.rendering import Render, Renderer
from toolkit.surface.samplers import make_sampler
from toolkit.surface.samplers.base import Sampler, Samples
from toolkit.surface.samplers.occupancy import RayBudget
from toolkit.surface.scenes import load_scene
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.sdf import SignedDistanceField
from toolkit.surface.settings import (
    BackgroundSettings,
    DensitySettings,
    GridSettings,
    HeadSettings,
    MeshSettings,
    SamplerSettings,
    SceneSettings,
    SdfSettings,
)
from toolkit.surface.tables import LazyAdamW, TableExchange
from toolkit.surface.verb_settings import EvaluateSettings, PrepareSettings, RenderSettings
from toolkit.surface.views import Views

__all__ = [
    "AngleMap",
    "BackgroundSettings",
    "CameraCorrections",
    "DeflectionField",
    "DensitySettings",
    "EvaluateSettings",
    "GridSettings",
    "HashGrid",
    "HeadSettings",
    "Landmarks",
    "LazyAdamW",
    "MeshSettings",
    "NeuSDensity",
    "NoSurfaceError",
    "PrepareSettings",
    "RadianceField",
    "RayBudget",
    "Rays",
    "Render",
    "RenderSettings",
    "Renderer",
    "Sampler",
    "SamplerSettings",
    "Samples",
    "Scene",
    "SceneSettings",
    "SdfSettings",
    "SignedDistanceField",
    "TableExchange",
    "Views",
    "VolSDFDensity",
    "align_depth_priors",
    "angle_between",
    "angle_gate",
    "composite",
    "compositing_weights",
    "deflect",
    "eikonal_error",
    "evaluate_mesh",
    "export_mesh",
    "inspect_scene",
    "load_scene",
    "make_background",
    "make_sampler",
    "mask_error",
    "normal_change",
    "normal_error",
    "prepare_scene",
    "preview_views",
    "probe",
    "relative_depth_loss",
    "s3im_loss",
    "save_renders",
    "score_mesh",
    "sensor_errors",
    "unbias",
]
