"""Surface reconstruction from posed photos: scenes, fields, sampling, losses and meshes."""

from typing import TYPE_CHECKING

from toolkit.common.lazy_names import lazy_names

if TYPE_CHECKING:
    from toolkit.surface.cameras.corrections import CameraCorrections
    from toolkit.surface.cameras.rays import Rays
    from toolkit.surface.cameras.views import Views
    from toolkit.surface.fields.encodings import unit
    from toolkit.surface.fields.hash_grid import HashGrid
    from toolkit.surface.fields.heads import DeflectionField, RadianceField, composite_head
    from toolkit.surface.fields.sdf import SignedDistanceField
    from toolkit.surface.fields.step_numbers import StepNumbers
    from toolkit.surface.fitting.angle_map import AngleMap, gather_rays
    from toolkit.surface.fitting.landmarks import Landmarks, start_errors
    from toolkit.surface.fitting.losses import (
        depth_trust,
        eikonal_error,
        mask_error,
        masked_mean,
        normal_change,
        normal_error,
        ray_psnr,
        relative_depth_loss,
        s3im_loss,
        sensor_errors,
        weighted_sum,
    )
    from toolkit.surface.fitting.optimizer import OptimizerSettings, build_optimizer
    from toolkit.surface.fitting.start import (
        describe_start,
        fitted_to_weights,
        make_sdf,
        start_from_depth,
        trained_scene,
        training_views,
        with_fused_poses,
        with_trained_cell,
    )
    from toolkit.surface.fitting.table_gradients import LazyAdamW, TableExchange
    from toolkit.surface.kernels.fusing import plain_versions
    from toolkit.surface.meshes.evaluation import evaluate_mesh
    from toolkit.surface.meshes.evaluation.scores import score_mesh
    from toolkit.surface.meshes.export import NoSurfaceError, export_mesh, mesh_resolution
    from toolkit.surface.pictures.inspection import inspect_scene
    from toolkit.surface.pictures.new_views import save_renders
    from toolkit.surface.pictures.previews import Previews, preview_views
    from toolkit.surface.priors.alignment import align_depth_priors
    from toolkit.surface.rendering.background import choose_backdrop, make_background
    from toolkit.surface.rendering.deflection import angle_between, angle_gate, deflect
    from toolkit.surface.rendering.density import (
        NeuSDensity,
        VolSDFDensity,
        composite,
        compositing_weights,
        make_density,
        rendering_weights,
        unbias,
    )
    from toolkit.surface.rendering.probes import probe
    from toolkit.surface.rendering.render import Render, Renderer
    from toolkit.surface.rendering.samplers import make_sampler
    from toolkit.surface.rendering.samplers.base import RaySamples, Sampler
    from toolkit.surface.rendering.samplers.base import RaySamples as Samples  # its name in the first release
    from toolkit.surface.rendering.samplers.occupancy import RayBudget
    from toolkit.surface.scenes import load_scene
    from toolkit.surface.scenes.preparing import prepare_scene
    from toolkit.surface.scenes.preparing.in_run import with_prepared_scene
    from toolkit.surface.scenes.scene import Scene
    from toolkit.surface.scenes.stored import store_cameras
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
    from toolkit.surface.verb_settings import EvaluateSettings, ExportSettings, PrepareSettings, RenderSettings
    from toolkit.surface.verbs import (
        evaluate_verb,
        export_and_score,
        export_verb,
        inspect_verb,
        mesh_verb,
        prepare_verb,
        render_verb,
    )
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = [
    "AngleMap",
    "BackgroundSettings",
    "CameraCorrections",
    "DeflectionField",
    "DensitySettings",
    "EvaluateSettings",
    "ExportSettings",
    "GridSettings",
    "HashGrid",
    "HeadSettings",
    "Landmarks",
    "LazyAdamW",
    "MeshSettings",
    "NeuSDensity",
    "NoSurfaceError",
    "OptimizerSettings",
    "PrepareSettings",
    "Previews",
    "RadianceField",
    "RayBudget",
    "RaySamples",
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
    "StepNumbers",
    "TableExchange",
    "Views",
    "VolSDFDensity",
    "align_depth_priors",
    "angle_between",
    "angle_gate",
    "build_optimizer",
    "choose_backdrop",
    "composite",
    "composite_head",
    "compositing_weights",
    "deflect",
    "depth_trust",
    "describe_start",
    "eikonal_error",
    "evaluate_mesh",
    "evaluate_verb",
    "export_and_score",
    "export_mesh",
    "export_verb",
    "fitted_to_weights",
    "gather_rays",
    "inspect_scene",
    "inspect_verb",
    "load_scene",
    "make_background",
    "make_density",
    "make_sampler",
    "make_sdf",
    "mask_error",
    "masked_mean",
    "mesh_resolution",
    "mesh_verb",
    "normal_change",
    "normal_error",
    "plain_versions",
    "prepare_scene",
    "prepare_verb",
    "preview_views",
    "probe",
    "ray_psnr",
    "relative_depth_loss",
    "render_verb",
    "rendering_weights",
    "s3im_loss",
    "save_renders",
    "score_mesh",
    "sensor_errors",
    "start_errors",
    "start_from_depth",
    "store_cameras",
    "trained_scene",
    "training_views",
    "unbias",
    "unit",
    "weighted_sum",
    "with_fused_poses",
    "with_prepared_scene",
    "with_trained_cell",
]
