"""ND-SDF (Tang et al., ICLR 2025): a room's or an object's surface from posed photos and imperfect priors.

A deflection field learns the rotation that carries each rendered normal onto its prior. A large angle θ marks a
prior that is wrong, usually at a thin part, and shifts the effort there from the priors to the photos.
"""

# After the settings come the angle gates, the schedules, the model, the losses and the loop.
# Shapes: B images, R rays per image, S samples per ray. Distances are in scene units, in which the scene spans 2.

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

import toolkit
from toolkit import Adjustable, Noise, OneOrMore, PerCommand, Run, Settings, Weight, meshes, ramp, scenes, surface
from toolkit.scenes import Scene
from toolkit.surface import Landmarks, Rays, Views, angle_gate, composite, masked_mean

Fraction = Annotated[float, Field(ge=0, le=1)]
Terms = dict[str, Tensor]
Doubt = Tensor | float  # ω, (B, R); 0 without a deflection field


class DeflectionSettings(Settings):
    enabled: bool = True
    """Learn the deflection field. false trusts the priors everywhere, like MonoSDF."""
    derived_normals: bool = False
    """Without normal priors, learn it for the normals of stereo, its planes, and corrected depth priors."""
    head: surface.HeadSettings = surface.HeadSettings(width=32, code_size=0)
    anneal_end: Fraction = 0.15
    """The fraction of the run over which the deflection fades in. Guided sampling, colour and unbiasing start then."""
    sampling_gain: NonNegativeFloat = 4.0
    """Pixels with a large deflection angle are sampled up to 1 + this times as often."""
    color_gain: NonNegativeFloat = 2.0
    """The colour loss of rays with a large deflection angle counts up to 1 + this times as much."""
    color_slope: PositiveFloat = 25.0
    """Slope of the sigmoid that raises that colour weight with the deflection angle, per radian."""
    color_midpoint_degrees: NonNegativeFloat = 15.0
    """The deflection angle at which the colour weight has risen halfway."""
    unbias: bool = True
    """Unbias VolSDF's density where the deflection angle is large, so that rays can pass close to a thin part."""


class LossSettings(surface.AddedWeights):
    # The ramps let the depth prior lay out the room, then the photos grow its thin parts, then the priors flatten
    # what reflections and pose errors have dented.
    color: Weight = (0.4, 0.6, 1.0, 0.2)
    """Weight of the L1 colour loss. Each weight is a number, or [start, end, first, last] to ramp over the run."""
    normal: Weight = 0.025
    """Weight of the normal-prior loss, which uses the deflected normal where the deflection angle is large."""
    depth: Weight = (0.1, 0.15, 1.0, 0.1)
    """Weight of the depth-prior loss, after a scale and shift per image. It fades as the deflection angle grows."""
    eikonal: Weight = 0.005
    """Weight of the eikonal term (‖∇f‖ − 1)²."""
    smoothness: Weight = 0.001
    """Weight of the L2 distance between the normals at neighbouring points."""
    curvature: Weight = 0.0
    """Weight of |Δf|, the SDF's Laplacian. It also warms up over the first grid level, and falls with each later."""
    color_mse: Weight = 0.0
    """Weight of the squared colour error."""
    s3im: Weight = 0.0
    """Weight of S3IM: 1 − SSIM between the rendered and true colours of shuffled rays."""
    plain_normal: Weight = 0.0
    """Weight of the deflected normal's error against the prior at any deflection angle, in camera axes."""
    plain_depth: Weight = 0.0
    """Weight of the depth-prior loss at any deflection angle."""
    adaptive_smoothness: Weight = 0.0
    """Weight of a smoothness term that fades as the deflection angle grows."""
    patch: Weight = 0.1
    """Weight of the multi-view patch loss. It acts on a start that was fused without a sensor."""
    point_sdf: Weight = 0.5
    """Weight of |f| at the scene's sparse points, which draws the surface through them."""
    point_normal: Weight = 0.01
    """Weight of the error between the SDF's gradient and the sparse points' normals."""


class Config(toolkit.RecipeConfig):
    steps: PositiveInt = 3000
    batch_size: PositiveInt = 8
    """Images per step, over all processes."""
    rays_per_image: PositiveInt = 64
    """Rays that a step renders from each of its images."""
    initial_levels: PositiveInt = 4
    """Hash grid levels that are active from the start."""
    levels_end: Fraction = 0.15
    """The fraction of the run by which all hash grid levels are active."""
    sensor_band: PositiveFloat = 0.02
    """How far from a measured surface a sample counts as near it, where the scene spans 2."""
    stream: Adjustable[bool | None] = None
    """Keep pixels and the angle map on the host; by default if they would fill half of the GPU's free memory."""
    eval_every: Adjustable[PositiveInt | None] = 1000
    """Steps between renders of the held-out views. The last step has them in any case."""
    preview_downscale: Adjustable[PositiveInt | None] = None
    """Divide the sides of the held-out views' renders by this; by default they are at most 640 pixels."""
    preview_fields: Adjustable[OneOrMore[str]] = ()
    """Further fields of the recipe's Render that those renders show, such as opacity."""
    mesh_every: Adjustable[PositiveInt | None] = None
    """Steps between meshes. One is always made at the end."""
    data: scenes.SceneSettings = scenes.SceneSettings()
    grid: surface.GridSettings = surface.GridSettings()
    sdf: surface.SdfSettings = surface.SdfSettings()
    radiance: surface.HeadSettings = surface.HeadSettings()
    density: surface.DensitySettings = surface.DensitySettings()
    sampler: surface.SamplerSettings = surface.SamplerSettings()
    background: surface.BackgroundSettings = surface.BackgroundSettings()
    deflection: DeflectionSettings = DeflectionSettings()
    loss: LossSettings = LossSettings()
    optimizer: surface.OptimizerSettings = surface.OptimizerSettings()
    mesh: Adjustable[meshes.MeshSettings] = meshes.MeshSettings()
    prepare: PerCommand[scenes.PrepareSettings] = scenes.PrepareSettings()
    render: PerCommand[surface.RenderSettings] = surface.RenderSettings()
    export: PerCommand[meshes.ExportSettings] = meshes.ExportSettings()
    evaluate: PerCommand[meshes.EvaluateSettings] = meshes.EvaluateSettings()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        self.sampler.check_fit(self.density, self.run.compile is True)
        if not set(self.preview_fields) <= set(Render._fields):
            raise ValueError(f"preview_fields takes the fields of Render: {', '.join(Render._fields)}")
        return self

    @property
    def steps_per_level(self) -> float:
        return self.levels_end * self.steps / max(self.grid.levels, 1)


# The four angle gates. Each is S(θ; k, θ₀) = sigmoid(k (θ − θ₀)), with θ in radians.


def prior_gate(angle: Tensor) -> Tensor:
    """ω = S(θ; 12.5, 15°): the doubt in a ray's priors, which count 1 − ω."""
    return angle_gate(angle, 12.5, 15)


def color_gate(angle: Tensor, settings: DeflectionSettings) -> Tensor:
    """A ray's colour loss counts 1 + color_gain · S(θ; 25, 15°), with the default settings."""
    return angle_gate(angle, settings.color_slope, settings.color_midpoint_degrees)


def sampling_gate(stored_angle: Tensor) -> Tensor:
    """A pixel is sampled in proportion to 1 + sampling_gain · S(θ; 25, 15°), by its θ in the angle map."""
    return angle_gate(stored_angle, 25, 15)


def unbiasing_gate(stored_angle: Tensor) -> Tensor:
    """A ray's density is unbiased with the strength κ · S(θ; 25, 10°), by its θ in the angle map."""
    return angle_gate(stored_angle, 25, 10)


class Schedule(NamedTuple):
    """The numbers are scalar tensors, as floats would cause recompiles."""

    guided: bool  # whether the angle steers pixel sampling and the colour loss
    unbiased: bool
    progress: Tensor  # the fraction of the run that is done
    curvature_factor: Tensor
    annealing: Tensor  # the fraction of the deflection that is applied
    unbiasing: Tensor  # κ


class Render(NamedTuple):
    rgb: Tensor  # (B, R, 3)
    opacity: Tensor  # (B, R), of what lies within the bounds
    depth: Tensor  # (B, R), z-depth
    normal: Tensor  # (B, R, 3), world axes
    deflected_normal: Tensor  # (B, R, 3)
    quaternion: Tensor | None  # (B, R, 4), of any length
    angle: Tensor  # (B, R): θ, between the two normals
    foreground: Tensor  # (B, R): whether the ray crosses the surface
    samples: surface.RaySamples
    sdf: Tensor  # (B, R, S)
    sdf_gradients: Tensor  # (B, R, S, 3)
    probes: surface.Probes | None  # this and the next two exist in training only
    point_errors: tuple[Tensor, Tensor] | None  # distance and normal at the sparse points
    start_errors: Terms | None  # how far the SDF has left a fused start


class Model(nn.Module):
    def __init__(self, cfg: Config, scene: Scene) -> None:
        super().__init__()
        self.cfg, images = cfg, len(scene.training_frames)
        self.sdf, self.buried_cameras = surface.make_sdf(cfg.sdf, cfg.grid, scene)
        self.radiance = surface.RadianceField(images, self.sdf.feature_count, **dict(cfg.radiance))
        self.deflection = None
        has_normals = "prior_normal" in scene.maps or (cfg.deflection.derived_normals and scene.priors_corrected)
        if cfg.deflection.enabled and has_normals:
            self.deflection = surface.DeflectionField(images, self.sdf.feature_count, **dict(cfg.deflection.head))
        refines = cfg.optimizer.pose_lr_factor > 0, cfg.optimizer.exposure_lr_factor > 0
        self.cameras = surface.CameraCorrections(images, *refines)
        self.background = surface.make_background(cfg.background, cfg.grid, scene)
        self.backdrop, self.closed = surface.choose_backdrop(cfg.background, scene)
        self.density = surface.make_density(cfg.density, self.closed)
        self._as_tensors = surface.StepNumbers()

    def set_step(self, step: int) -> None:
        """Move the grids' active levels and the schedule to where they are after `step` steps."""
        cfg, progress = self.cfg, step / self.cfg.steps
        grid, anneal_end, steps_per_level = self.sdf.grid, cfg.deflection.anneal_end, cfg.steps_per_level
        grid.set_progress(step, steps_per_level, cfg.initial_levels)
        self.density.limit(*(cells * self.sdf.cell for cells in cfg.density.beta_cells))
        if self.background is not None and self.background.grid is not None:
            self.background.grid.set_progress(step, steps_per_level, initial_levels=4)
        guided = self.deflection is not None and progress > anneal_end
        unbiased = guided and cfg.deflection.unbias and cfg.density.kind == "volsdf"
        curvature = step / steps_per_level if step < steps_per_level else grid.growth ** min(1 - grid.annealed_level, 0)
        annealing = ramp((0, anneal_end, 0, 1), progress)
        unbiasing = ramp((anneal_end, max(anneal_end, 0.5), 0, 1), progress)
        numbers = self._as_tensors(grid.table.device, progress, curvature, annealing, unbiasing)
        self.schedule = Schedule(guided, unbiased, *numbers)

    @property
    def beta(self) -> Tensor:
        return self.density.width(self.schedule.progress)

    def forward(
        self,
        rays: Rays,
        samples: surface.RaySamples,
        known_angles: Tensor,
        noise: Noise | None = None,
        landmarks: Landmarks | None = None,
    ) -> Render:
        """Volume-render rays at their samples. `known_angles` (B, R) are their θ from the angle map."""
        cfg, schedule, points = self.cfg, self.schedule, rays.points_at(samples.distances)  # (B, R, S, 3)
        sdf, gradients, features = self.sdf(points, samples.valid)
        normals = surface.unit(gradients)
        density_input, cosines = sdf, rays.cosines(normals)
        if schedule.unbiased:
            density_input = surface.unbias(sdf, cosines, schedule.unbiasing * unbiasing_gate(known_angles)[..., None])
        weights = surface.rendering_weights(self.density, density_input, cosines, samples.lengths, schedule.progress)
        opacity = weights.sum(-1)  # (B, R)

        head_inputs = (points, normals, features), rays.directions, rays.images, samples.valid, cfg.sampler.min_weight
        rgb = surface.composite_head(self.radiance, weights, *head_inputs)
        if not self.closed:
            beyond: Any = self.backdrop if self.background is None else self.background(rays, noise)
            rgb = rgb + (1 - opacity[..., None]) * beyond
        deflected = normal = surface.unit(composite(weights, normals), 1e-6)  # (B, R, 3)
        quaternion = probes = point_errors = start_errors = None
        if self.deflection is not None:
            quaternion = surface.composite_head(self.deflection, weights, *head_inputs)
            deflected = surface.deflect(normal, quaternion, schedule.annealing)

        if noise is not None:  # the losses' further SDF queries, which DDP needs inside `forward`
            probes = surface.probe(self.sdf, points.detach(), samples.valid, noise, bool(cfg.loss.curvature))
            start_errors = surface.start_errors(self.sdf, points.shape[1], noise)
            if landmarks is not None:
                drawn = landmarks.draw(points.shape[1], noise)
                point_errors = drawn.errors(*self.sdf(drawn.positions)[:2])
        rgb = self.cameras.expose(rgb, rays.images)
        depth = (weights * samples.distances).sum(-1) * rays.depth_per_distance
        angle, foreground = surface.angle_between(normal, deflected), rays.hit & samples.cross_surface(sdf)
        per_ray = rgb, opacity, depth, normal, deflected, quaternion, angle, foreground
        return Render(*per_ray, samples, sdf, gradients, probes, point_errors, start_errors)

    def shade(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For a mesh: the colours of points (N, 3) as seen head-on, and their normals."""
        _, gradients, features = self.sdf(points)
        normals = surface.unit(gradients)
        colors = self.radiance(torch.cat([points, normals, features], -1)[None, :, None], -normals[None], None)
        return colors.view(-1, 3), normals

    def field(self) -> meshes.Field:
        start: Any = self.sdf.start if self.sdf.has_start else None
        return meshes.Field(self.sdf.distance, self.shade, self.sdf.grid.table.device, start)


def compute_losses(model: Model, render: Render, rays: Rays, coverage: Terms, noise: Noise) -> Terms:
    """The terms, named like their weights; any may be deleted. `coverage` is `masked_mean`'s, for each kind of mask."""
    doubt = 0.0 if model.deflection is None else prior_gate(render.angle)
    depth_doubt = surface.depth_doubt(doubt, render.depth, rays, model.sdf)  # the same, from a sphere and raw priors
    independent = rays.sensor_distance is not None and rays.prior_depth is not None  # priors that no sensor gave
    terms = paper_losses(model, render, rays, coverage, doubt if independent else depth_doubt, noise)
    # What ND-SDF lacks: object masks, a closed room, measured depth and a fused start. The paper's loss omits it.
    terms |= surface.added_losses(render, rays, coverage, depth_doubt, model.sdf, model.cfg.sensor_band, model.closed)
    return terms


def paper_losses(model: Model, render: Render, rays: Rays, coverage: Terms, doubt: Doubt, noise: Noise) -> Terms:
    assert render.probes is not None
    cfg, probes, with_prior, terms = model.cfg, render.probes, rays.prior_mask & render.foreground, {}
    difference = render.rgb - rays.rgb

    # Colour, with more weight where θ is large.
    error = difference.abs().mean(-1)
    if model.schedule.guided:
        error = error * (1 + cfg.deflection.color_gain * color_gate(render.angle, cfg.deflection) * render.foreground)
    terms["color"] = masked_mean(error, rays.usable, coverage["usable"])

    # The adaptive priors: (1 − ω) ℓ(N, N_prior) + ω ℓ(N_deflected, N_prior), and depth weighted by 1 − ω.
    if rays.prior_normal is not None:
        plain = surface.normal_error(render.normal, rays.prior_normal)
        deflected = surface.normal_error(render.deflected_normal, rays.prior_normal)
        terms["normal"] = masked_mean((1 - doubt) * plain + doubt * deflected, with_prior, coverage["prior"])
    if rays.prior_depth is not None:
        depths = render.depth, rays.prior_depth, with_prior
        terms["depth"] = surface.relative_depth_loss(*depths, 1 - doubt, coverage["prior"])

    # Regularisers of the SDF.
    gradients = torch.cat([render.sdf_gradients, probes.gradients[:, :, 1:]], 2)  # the samples, and a uniform point
    roughness = surface.normal_change(probes.gradients, probes.neighbour_gradients).mean(-1) * render.foreground
    terms["eikonal"] = masked_mean(surface.eikonal_error(gradients, render.samples.valid), rays.hit, coverage["hit"])
    terms["smoothness"] = masked_mean(roughness, rays.hit, coverage["hit"])
    if probes.laplacians is not None:
        curvature = model.schedule.curvature_factor * probes.laplacians.abs()
        terms["curvature"] = masked_mean(curvature, rays.hit, coverage["hit"])

    # Options of the authors' code.
    terms["color_mse"] = masked_mean(difference.square().mean(-1), rays.usable, coverage["usable"])
    if cfg.loss.s3im:
        terms["s3im"] = surface.s3im_loss(torch.where(rays.usable[..., None], render.rgb, rays.rgb), rays.rgb, noise)
    if cfg.loss.plain_normal and rays.prior_normal is not None:
        in_camera = surface.normal_error(render.deflected_normal @ rays.rotations, rays.prior_normal @ rays.rotations)
        terms["plain_normal"] = masked_mean(in_camera, with_prior, coverage["prior"])
    if cfg.loss.plain_depth and rays.prior_depth is not None:
        depths = render.depth, rays.prior_depth, with_prior
        terms["plain_depth"] = surface.relative_depth_loss(*depths, 1.0, coverage["prior"])
    if cfg.loss.adaptive_smoothness:
        terms["adaptive_smoothness"] = masked_mean((1 - doubt) * roughness, rays.hit, coverage["hit"])
    if render.point_errors is not None:
        terms["point_sdf"], terms["point_normal"] = render.point_errors
    return terms


def patch_loss(render: Render, rays: Rays, views: Views, images: Tensor, poses: Tensor, coverage: Terms) -> Tensor:
    """Geo-NeuS's: how unlike 5×5 points of the rendered tangent plane look in a ray's photo and in others.

    `images` (B, V) are each row's own and its neighbours, with their `poses` (B·V, 3, 4).
    """
    (rows, count), normals = images.shape, render.normal[:, :, None]
    depth, cosines = render.depth / render.opacity.clamp(min=0.1), rays.cosines(normals)  # (B, R), (B, R, 1)
    centres = rays.points_at((depth / rays.depth_per_distance)[..., None])  # (B, R, 1, 3)
    # The camera's x and y axes, slid along the ray into the plane, and as long as two pixels.
    axes = rays.rotations.mT[:, None, :2]
    axes = axes - rays.directions[:, :, None] * ((axes * normals).sum(-1) / cosines.clamp(max=-0.1))[..., None]
    axes = axes * (2 * depth.detach() / views.intrinsics[images[:, :1], 0, 0])[..., None, None]
    points = torch.cat([centres, centres + axes], 2).flatten(1, 2).repeat_interleave(count, 0)
    positions, _, inside = views.project(images.flatten(), points, poses)
    if views.masked:
        inside = inside & views.sample("pixel_mask", images.flatten(), positions)

    # So small a patch warps affinely, so three projections place all 25 points.
    centre, right, down = positions.unflatten(1, (-1, 3)).movedim(-1, 0)[..., None].unbind(-2)  # (2, B·V, R, 1)
    steps = torch.arange(25, device=depth.device)
    positions = centre + (steps % 5 - 2) * (right - centre) + (steps // 5 - 2) * (down - centre)
    grey = views.sample("grey", images.flatten(), positions.flatten(2).movedim(0, -1)).view(rows, count, -1, 25)
    own, others = (grey - grey.mean(-1, keepdim=True)).split([1, count - 1], 1)

    # 1 − SSIM's contrast and structure. Unlike 1 − NCC it is 0, and not noise, between patches without texture.
    errors = (own - others).square().mean(-1) / (own.square().mean(-1) + others.square().mean(-1) + (2 / 255) ** 2)
    errors = errors.where(inside[:, ::3].view(rows, count, -1)[:, 1:], 1).clamp(max=0.6)  # (B, V − 1, R)
    errors = errors.topk(count // 2, 1, largest=False).values.mean(1)  # the worse half may be occluded
    return masked_mean(errors, rays.usable & render.foreground & (cosines[..., 0] < -0.15), coverage["usable"])


def build_optimizer(model: Model) -> torch.optim.Optimizer:
    rates = model.cfg.optimizer
    lr_factors = {  # by the parameters' names; all others learn at optimizer.lr
        "*.table": rates.grid_lr_factor,
        "*.codes": rates.code_lr_factor,
        "density.learned_blur": rates.density_lr_factor,
        "cameras.pose_changes": rates.pose_lr_factor,
        "cameras.log_gains": rates.exposure_lr_factor,
    }
    return surface.build_optimizer(model, rates, lr_factors)


def build_sampler(model: Model) -> surface.Sampler:
    return surface.make_sampler(model.cfg.sampler, model.cfg.density.kind, model.sdf.grid.table.device)


def train(cfg: Config, compute_losses: Callable[..., Terms] = compute_losses) -> Model:
    """Fit the scene, and write mesh.ply into the run folder.

    A notebook can try other `compute_losses` without a copy of this file. Each term needs its weight in `cfg.loss`.
    """
    accelerator = toolkit.make_accelerator(cfg.run, auto_compile=cfg.sampler.kind != "occupancy")  # whose shapes vary
    surface.compile_ahead(accelerator.device)
    cfg, scene = scenes.scene_for_training(cfg, accelerator)  # posed, corrected and fused, once for this run
    meshes.mesh_resolution(scene, cfg.mesh)  # refuses a mesh that is too fine, in time
    model, aligned = build_model(cfg, scene).to(device := accelerator.device), bool(cfg.loss.aligned_depth)
    views = surface.training_views(scene, device, model.backdrop, cfg.stream, cfg.rays_per_image, aligned)
    previews = surface.Previews(scene, model.backdrop, cfg.preview_downscale, accelerator, cfg.preview_fields)
    landmarks = Landmarks.of(scene, device) if cfg.loss.point_sdf or cfg.loss.point_normal else None
    matches = cfg.loss.patch and model.sdf.has_start and "sensor_depth" not in scene.maps and len(views) > 1
    neighbours = views.neighbours(min(8, len(views) - 1)) if matches else None
    loader = toolkit.StepLoader(torch.arange(len(views)), accelerator, cfg)

    angle_map, sampler = surface.AngleMap(views, needed=model.deflection is not None), build_sampler(model)
    budget = surface.RayBudget(cfg.rays_per_image, cfg.sampler.samples_per_ray, min(views.fewest_pixels, 8192))
    table_exchange = surface.TableExchange(model, accelerator)
    prepared, optimizer = accelerator.prepare(model, build_optimizer(model))
    stages: list[Any] = [angle_map.choose_pixels, views.rays, sampler, compute_losses, patch_loss]
    stages = [*map(torch.compile, stages)] if (compiles := toolkit.compiles(accelerator)) else stages
    choose_pixels, rays_through, sample, losses_of, patches_of = stages

    state: dict[str, Any] = {"angle_map": angle_map, "sampler": sampler, "budget": budget}
    facts, scoring = scene.run_facts, {"downscale": cfg.preview_downscale}
    with Run(cfg, accelerator, model, state=state, facts=facts, maximize=previews.score, scoring=scoring) as run:
        run.say(surface.describe_start(scene, views, model.sdf, model.buried_cameras, compiles))
        for step in run.steps():
            # Advance the schedules.
            model.set_step(step)
            toolkit.scale_lr(optimizer, lr_factor := cfg.optimizer.lr_factor(step, cfg.steps, cfg.steps_per_level))
            beta = model.beta.detach()
            sampler.refresh(model.sdf.distance, step, beta)

            # Choose pixels, more of them where the angle map holds a large θ.
            batch, gain = loader.batch(step), cfg.deflection.sampling_gain * model.schedule.guided
            pixels = choose_pixels(batch.data, budget.rays, batch.noise, gain, sampling_gate)  # (B, R)
            all_rays = rays_through(batch.data, pixels)
            coverage = all_rays.coverage(accelerator)
            angles, foreground, counts = angle_map.at(pixels), torch.empty_like(pixels), torch.empty_like(pixels)

            # Render their rays, and accumulate the gradient.
            optimizer.zero_grad()
            for part in loader.microbatches(batch, prepared):
                rays = model.cameras.move(all_rays.take(part.rows), moving := step >= cfg.levels_end * cfg.steps)
                samples = sample(model.sdf.distance, rays, beta, part.noise)
                render = prepared(rays, samples, angles[part.rows], part.noise, landmarks)
                terms = losses_of(model, render, rays, coverage, part.noise)
                if neighbours is not None:  # compare each image with four of them
                    own, order = batch.data[part.rows], part.noise.rand("neighbours", neighbours.shape[1]).argsort()
                    images = torch.cat([own[:, None], neighbours[own].gather(1, order[:, :4])], 1)
                    poses = model.cameras.poses(views.poses, images.flatten(), moving)
                    terms["patch"] = patches_of(render, rays, views, images, poses, coverage)
                loss = surface.weighted_sum(terms, cfg.loss, step / cfg.steps)
                with table_exchange.in_place():
                    accelerator.backward(loss * part.share)
                angles[part.rows], foreground[part.rows] = render.angle, render.foreground
                counts[part.rows] = samples.counts + (model.background.samples if model.background else 0)
                run.log(loss=loss, **terms, beta=beta, angle_degrees=render.angle.mean().rad2deg())
                run.log(psnr=surface.ray_psnr(render.rgb, rays, coverage["usable"]))

            # Update the angle map and the ray budget from the rays of all processes, and then the weights.
            pixels, angles, foreground, counts = surface.gather_rays(accelerator, pixels, angles, foreground, counts)
            with table_exchange.meanwhile():
                angle_map.update(pixels, angles, foreground)
                budget.update(counts.sum() / len(counts))
            toolkit.guarded_step(optimizer, accelerator, cfg.optimizer.max_grad_norm)
            run.log(lr=cfg.optimizer.lr * lr_factor, levels=model.sdf.grid.active_levels)

            # Evaluate, with the schedules as a checkpoint of this step would have them.
            model.set_step(step + 1)
            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    previews.report(run, new_view_renderer(model, sampler), model.cameras.applied(scene))
            if run.every(cfg.mesh_every, last=False):
                with run.interruptible(), suppress(meshes.NoSurfaceError):  # a young SDF may have none yet
                    path, views_path = (run.preview_path.with_suffix(suffix) for suffix in (".ply", ".mesh.png"))
                    run.report(**save_mesh(model, scene, path, views_path, accelerator))

        previews.report(run, new_view_renderer(model, sampler), model.cameras.applied(scene))
        run.report(**save_mesh(model, scene, run.folder / "mesh.ply", run.folder / "previews/mesh.png", accelerator))
        run.say(f"The mesh is {run.folder / 'mesh.ply'}")
        run.suggest("export")
    return model


def new_view_renderer(model: Model, sampler: surface.Sampler) -> surface.Renderer:
    def render_rays(rays: Rays) -> Render:
        samples = sampler(model.sdf.distance, rays, model.beta)
        first = model(rays, samples, torch.zeros_like(rays.far))  # a new view has no angle map, so this finds its θ
        return model(rays, samples, first.angle) if model.schedule.unbiased else first

    return render_rays


def save_mesh(model: Model, scene: Scene, path: Path, views_path: Path, accelerator: Accelerator) -> dict[str, float]:
    scene = model.cameras.applied(scene)  # culling and colours follow the refined poses
    return meshes.export_and_score(path, model.field(), scene, model.cfg.mesh, views_path, accelerator)


def build_model(cfg: Config, scene: Scene | None = None, step: int | None = None) -> Model:
    """For this scene or else that of the run in run.dir, with the schedules at `step` or else at their end."""
    torch.set_float32_matmul_precision("highest")  # TF32 would round positions by millimetres
    model = Model(cfg, scene or scenes.scene_of_run(cfg))
    model.set_step(cfg.steps if step is None else step)
    return model


def load_model(cfg: Config) -> tuple[Model, Scene, Accelerator]:
    """The newest model of the run in run.dir, and its scene with the poses that the model fits."""
    accelerator, scene = toolkit.make_accelerator(cfg.run, auto_compile=False), scenes.scene_of_run(cfg)
    model = build_model(cfg, scene).to(accelerator.device)
    model.set_step(toolkit.load_trained(model, cfg, scene.facts))
    return model, model.cameras.applied(scene), accelerator


def mesh(cfg: Config) -> None:
    """Write the run's whole surface in the input's coordinates to out: .ply, .obj or .glb, by default its mesh.ply."""
    model, scene, accelerator = load_model(cfg)
    meshes.mesh_verb(model.field(), scene, cfg.mesh, cfg.in_run(), cfg.out, accelerator)


def export(cfg: Config) -> None:
    """Make an upright, decimated, textured asset in out: .glb, .obj, .ply or .stl, by default the run's asset.glb."""
    model, scene, accelerator = load_model(cfg)
    meshes.export_verb(model.field(), scene, cfg.mesh, cfg.export, cfg.in_run(), cfg.out, accelerator)


def render(cfg: Config) -> None:
    """Write the run's held-out views, their PSNR and SSIM, and a fly-through into out, by default its renders/."""
    model, scene, accelerator = load_model(cfg)
    (sampler := build_sampler(model)).catch_up(model.sdf.distance, model.beta)
    renderer, out = new_view_renderer(model, sampler), cfg.out or cfg.in_run("renders")
    surface.render_verb(renderer, scene, model.backdrop, cfg.render, out, accelerator)


def depth(cfg: Config) -> None:
    """Write the depth maps that the run started from, and a dense coloured point cloud, into out or its depth/."""
    meshes.depth_verb(scenes.scene_of_run(cfg), cfg.run, cfg.out or cfg.in_run("depth"))


def evaluate(cfg: Config) -> None:
    """Score the run's mesh, or evaluate.mesh, against evaluate.reference."""
    meshes.evaluate_verb(cfg.evaluate, cfg.data, cfg.run, cfg.out)


def inspect(cfg: Config) -> None:
    """Say what data.path holds and what looks wrong, and draw it into out, by default scene.png."""
    scenes.inspect_verb(cfg.data, cfg.run, cfg.out)


def prepare(cfg: Config) -> None:
    """Make a scene that runs can share in the folder out, from the video, photos or posed scene in data.path."""
    scenes.prepare_verb(cfg.prepare, cfg.data, cfg.run, cfg.out)


if __name__ == "__main__":
    toolkit.main(train, prepare, inspect, mesh, export, render, depth, evaluate)
