from .cameras.corrections import CameraCorrections as CameraCorrections
from .cameras.rays import Rays as Rays
from .cameras.views import Views as Views
from .fields.encodings import unit as unit
from .fields.hash_grid import HashGrid as HashGrid
from .fields.heads import (
    DeflectionField as DeflectionField,
    RadianceField as RadianceField,
    composite_head as composite_head,
)
from .fields.sdf import SignedDistanceField as SignedDistanceField
from .fields.step_numbers import StepNumbers as StepNumbers
from .fitting.added_losses import AddedWeights as AddedWeights, added_losses as added_losses, depth_doubt as depth_doubt
from .fitting.angle_map import AngleMap as AngleMap, gather_rays as gather_rays
from .fitting.landmarks import Landmarks as Landmarks, start_errors as start_errors
from .fitting.losses import (
    depth_trust as depth_trust,
    eikonal_error as eikonal_error,
    mask_error as mask_error,
    masked_mean as masked_mean,
    normal_change as normal_change,
    normal_error as normal_error,
    ray_psnr as ray_psnr,
    relative_depth_loss as relative_depth_loss,
    s3im_loss as s3im_loss,
    sensor_errors as sensor_errors,
    weighted_sum as weighted_sum,
)
from .fitting.optimizer import OptimizerSettings as OptimizerSettings, build_optimizer as build_optimizer
from .fitting.start import describe_start as describe_start, make_sdf as make_sdf, training_views as training_views
from .fitting.table_gradients import LazyAdamW as LazyAdamW, TableExchange as TableExchange
from .kernels.ahead import compile_ahead as compile_ahead
from .kernels.dispatch import plain_versions as plain_versions
from .pictures.new_views import render_verb as render_verb
from .pictures.previews import Previews as Previews
from .rendering.background import choose_backdrop as choose_backdrop, make_background as make_background
from .rendering.deflection import angle_between as angle_between, angle_gate as angle_gate, deflect as deflect
from .rendering.density import (
    NeuSDensity as NeuSDensity,
    VolSDFDensity as VolSDFDensity,
    composite as composite,
    compositing_weights as compositing_weights,
    laplace_density as laplace_density,
    make_density as make_density,
    rendering_weights as rendering_weights,
    unbias as unbias,
)
from .rendering.probes import Probes as Probes, probe as probe
from .rendering.render import Renderer as Renderer
from .rendering.samplers import make_sampler as make_sampler
from .rendering.samplers.base import RaySamples as RaySamples, Sampler as Sampler
from .rendering.samplers.cached import CachedSampler as CachedSampler
from .rendering.samplers.error_bounded import ErrorBoundedSampler as ErrorBoundedSampler
from .rendering.samplers.hierarchical import HierarchicalSampler as HierarchicalSampler
from .rendering.samplers.occupancy import OccupancySampler as OccupancySampler, RayBudget as RayBudget
from .settings import (
    BackgroundSettings as BackgroundSettings,
    DensitySettings as DensitySettings,
    GridSettings as GridSettings,
    HeadSettings as HeadSettings,
    RenderSettings as RenderSettings,
    SamplerSettings as SamplerSettings,
    SdfSettings as SdfSettings,
)
