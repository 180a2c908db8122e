"""ND-SDF (Tang et al., ICLR 2025): a room's or an object's surface from posed photos and imperfect priors.

A second field learns the rotation that carries each rendered normal onto its prior. A large angle marks a
prior that is wrong, usually at a thin part, and shifts the effort there from the priors to the photos.
"""

# Shapes: B images, R rays per image, S samples per ray.

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

import toolkit
from toolkit import (
    Adjustable,
    InputError,
    Noise,
    PerCommand,
    RecipeConfig,
    Run,
    Settings,
    Weight,
    masked_mean,
    ramp,
    surface,
)
from toolkit.surface import Landmarks, Rays, Render, Samples, Scene, angle_gate, composite

Fraction = Annotated[float, Field(ge=0, le=1)]
Terms = dict[str, Tensor]


class DeflectionSettings(Settings):
    enabled: bool = True
    """false trusts the priors everywhere: the plain-prior baseline."""
    head: surface.HeadSettings = surface.HeadSettings(width=32, code_size=0)
    anneal_end: Fraction = 0.15
    """The fraction of the run over which the rotation fades in. The mechanisms below start after it."""
    sampling_gain: NonNegativeFloat = 4.0
    """Pixels with a large angle are chosen up to 1 + this times as often."""
    color_gain: NonNegativeFloat = 2.0
    """Their colour loss counts up to 1 + this times as much."""
    color_slope: PositiveFloat = 25.0
    """How steeply that weight rises, per radian."""
    color_midpoint_degrees: NonNegativeFloat = 15.0
    """The angle at which it is halfway, in degrees."""
    unbias: bool = True
    """Their VolSDF density is unbiased, so that rays can pass close to a thin part."""


class LossSettings(Settings):
    # The depth prior lays out the room, then the photos grow its thin parts, then the priors flatten what
    # reflections and pose errors have dented.
    color: Weight = (0.4, 0.6, 1.0, 0.2)
    """L1 against the photos. Each weight is a number, or [start, end, first, last] to ramp over the run."""
    color_mse: Weight = 0.0
    """Squared error against the photos."""
    s3im: Weight = 0.0
    """Structural similarity of shuffled rays."""
    mask: Weight = 0.1
    """Cross-entropy between opacity and the object masks."""
    normal: Weight = 0.025
    """Against the normal prior, through the deflected normal where the angle is large."""
    depth: Weight = (0.1, 0.15, 1.0, 0.1)
    """Against the depth prior after a scale and shift per image, and less where the angle is large."""
    aligned_depth: Weight = (0.05, 0.15, 1.0, 0.1)
    """Where there is no sensor depth, the priors are aligned across views and stand in for it."""
    plain_normal: Weight = 0.0
    """The deflected normal against the prior whatever the angle, in camera axes."""
    plain_depth: Weight = 0.0
    """Against the depth prior whatever the angle."""
    point_sdf: Weight = 0.5
    """Draws the surface through the scene's sparse points."""
    point_normal: Weight = 0.01
    """Against their normals."""
    eikonal: Weight = 0.005
    """Keeps the SDF's slope at 1."""
    smoothness: Weight = 0.001
    """Keeps neighbouring normals alike."""
    adaptive_smoothness: Weight = 0.0
    """The same, and less where the angle is large."""
    curvature: Weight = 0.0
    """The Laplacian's size. It also warms up over the first level, and falls as finer levels come in."""
    enclosure: Weight = 0.2
    """Makes a room's ray that crosses no surface end in solid. No prior reaches a wall beyond the bounds."""
    sensor_depth: Weight = 1.0
    """L1 between rendered and measured depth."""
    free_space: Weight = 1.0
    """Against solid samples in front of a measured surface."""
    near_surface: Weight = 1.0
    """Ties the SDF to the measurement for samples within sensor_band of it."""


class OptimizerSettings(Settings):
    kind: Literal["adamw", "adam", "lazy_adamw"] = "adamw"
    """adamw; adam, which has no weight decay; or lazy_adamw, which passes over table rows that no ray touched."""
    lr: PositiveFloat = 1e-2
    """The networks' highest learning rate."""
    grid_lr_factor: PositiveFloat = 1.0
    """The hash tables' rate, as a multiple of lr."""
    code_lr_factor: PositiveFloat = 0.1
    """The appearance codes' rate, as a multiple of lr. Quick codes explain a photo without the right geometry."""
    density_lr_factor: PositiveFloat = 0.1
    """The rate of the density's blur where that is learned, as a multiple of lr."""
    pose_lr_factor: NonNegativeFloat = 0.0
    """The rate at which the poses are refined once all levels are active, as a multiple of lr. Try 0.03."""
    exposure_lr_factor: NonNegativeFloat = 0.0
    """The rate of a gain per image and colour channel, as a multiple of lr. Try 1."""
    schedule: Literal["exponential", "steps"] = "exponential"
    """exponential; or steps, which warms up over the first grid level and later falls tenfold twice."""
    final_factor: PositiveFloat = 0.1
    """The share to which exponential takes all rates."""
    drops: tuple[Fraction, Fraction] = (0.6, 0.8)
    """The fractions of the run at which schedule=steps falls."""
    cooldown_fraction: Fraction = 0.0
    """The last fraction of the run, over which all rates fall to 0. Updates shift the whole surface to and fro."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's, on every parameter."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the gradient to this length."""


class Config(RecipeConfig):
    steps: PositiveInt = 3000
    batch_size: PositiveInt = 8
    """Images per step, over all processes."""
    rays_per_image: PositiveInt = 64
    """Pixels rendered from each of them."""
    initial_levels: PositiveInt = 4
    """Grid levels that are active from the start."""
    levels_end: Fraction = 0.15
    """The fraction of the run by which all levels are active."""
    sensor_band: PositiveFloat = 0.02
    """How far from a measured surface a sample counts as near it, where the scene spans 2."""
    stream: Adjustable[bool | None] = None
    """Keep pixels and the angle map on the host; by default if they would fill half of the GPU's free memory."""
    eval_every: Adjustable[PositiveInt | None] = 1000
    """Steps between renders of the held-out views. The last step has them in any case."""
    preview_downscale: Adjustable[PositiveInt | None] = None
    """They show one pixel in so many along each side; by default at most 640."""
    mesh_every: Adjustable[PositiveInt | None] = None
    """Steps between meshes. One is always made at the end."""
    data: surface.SceneSettings = surface.SceneSettings()
    grid: surface.GridSettings = surface.GridSettings()
    sdf: surface.SdfSettings = surface.SdfSettings()
    radiance: surface.HeadSettings = surface.HeadSettings()
    density: surface.DensitySettings = surface.DensitySettings()
    sampler: surface.SamplerSettings = surface.SamplerSettings()
    background: surface.BackgroundSettings = surface.BackgroundSettings()
    deflection: DeflectionSettings = DeflectionSettings()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    mesh: Adjustable[surface.MeshSettings] = surface.MeshSettings()
    prepare: PerCommand[surface.PrepareSettings] = surface.PrepareSettings()
    render: PerCommand[surface.RenderSettings] = surface.RenderSettings()
    evaluate: PerCommand[surface.EvaluateSettings] = surface.EvaluateSettings()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.sampler.kind == "error_bounded" and self.density.kind != "volsdf":
            raise ValueError("sampler.kind=error_bounded bounds the error of density.kind=volsdf alone. Change one")
        if self.run.compile and self.sampler.kind == "occupancy":
            raise ValueError("run.compile needs fixed shapes, which sampler.kind=occupancy does not have. Change one")
        return self

    @property
    def steps_per_level(self) -> float:
        return self.levels_end * self.steps / max(self.grid.levels, 1)


class Model(nn.Module):
    def __init__(self, cfg: Config, scene: Scene) -> None:
        super().__init__()
        self.cfg = cfg
        images, indoors = len(scene.training_frames), scene.mode == "room"
        automatic = {"radius": scene.initial_radius, "share_grid": not indoors, "hollow": indoors}
        options: dict[str, Any] = automatic | cfg.sdf.model_dump(exclude_none=True)
        self.sdf = surface.SignedDistanceField(surface.HashGrid(**dict(cfg.grid)), **options)
        self.buried_cameras = self.sdf.clear_space_around(torch.tensor(scene.camera_centres, dtype=torch.float32))
        features = self.sdf.feature_count
        self.radiance = surface.RadianceField(images, features, **dict(cfg.radiance))
        self.deflection = None
        if cfg.deflection.enabled and "prior_normal" in scene.maps:
            self.deflection = surface.DeflectionField(images, features, **dict(cfg.deflection.head))
        refines = cfg.optimizer.pose_lr_factor > 0, cfg.optimizer.exposure_lr_factor > 0
        self.cameras = surface.CameraCorrections(images, *refines)
        self.background = surface.make_background(cfg.background, cfg.grid, scene)
        # The grey level of light that nothing stops, unless a background model supplies it.
        self.backdrop = float(cfg.background.white) if self.background is None else None
        self.closed = indoors and self.backdrop == 0
        density = surface.NeuSDensity if cfg.density.kind == "neus" else surface.VolSDFDensity
        self.density = density(cfg.density.beta, cfg.density.final_beta, cfg.density.schedule_power, self.closed)

    def set_step(self, step: int) -> None:
        """Move the model's schedules to where they are after `step` steps."""
        cfg, progress = self.cfg, step / self.cfg.steps
        grid, anneal_end, steps_per_level = self.sdf.grid, cfg.deflection.anneal_end, cfg.steps_per_level
        grid.set_progress(step, steps_per_level, cfg.initial_levels)
        if self.background is not None and self.background.grid is not None:
            self.background.grid.set_progress(step, steps_per_level, initial_levels=4)
        curvature = step / steps_per_level if step < steps_per_level else grid.growth ** min(1 - grid.annealed_level, 0)
        self.guided = self.deflection is not None and progress > anneal_end
        self.unbiased = self.guided and cfg.deflection.unbias and cfg.density.kind == "volsdf"
        annealing = ramp((0, anneal_end, 0, 1), progress)
        unbiasing = ramp((anneal_end, max(anneal_end, 0.5), 0, 1), progress)
        # Scalar tensors on the host mix with any device for free. Compiled code would treat floats as constants.
        schedules = map(torch.tensor, map(float, (progress, curvature, annealing, unbiasing)))
        self.progress, self.curvature_factor, self.annealing, self.unbiasing = schedules

    @property
    def beta(self) -> Tensor:
        return self.density.width(self.progress)

    def forward(
        self,
        rays: Rays,
        samples: Samples,
        known_angles: Tensor,
        noise: Noise | None = None,
        landmarks: Landmarks | None = None,
    ) -> Render:
        """Render rays at their samples, given each ray's deflection angle (B, R) from earlier."""
        points = rays.points_at(samples.distances)  # (B, R, S, 3)
        sdf, gradients, features = self.sdf(points, samples.valid)
        normals = F.normalize(gradients, dim=-1)
        cosines = (normals * rays.directions[:, :, None]).sum(-1)
        sharpened = sdf
        if self.unbiased:
            sharpened = surface.unbias(sdf, cosines, self.unbiasing * angle_gate(known_angles, 25, 10)[..., None])
        weights = surface.compositing_weights(self.density(sharpened, cosines, samples.lengths, self.progress))
        opacity = weights.sum(-1)

        head_inputs = (torch.cat([points, normals, features], -1), rays.directions, rays.images, samples.valid)
        rgb = composite(weights, self.radiance(*head_inputs))
        if not self.closed:
            beyond = float(self.cfg.background.white) if self.background is None else self.background(rays, noise)
            rgb = rgb + (1 - opacity[..., None]) * beyond
        deflected = normal = F.normalize(composite(weights, normals), dim=-1, eps=1e-6)  # (B, R, 3)
        quaternion = probes = point_errors = None
        if self.deflection is not None:
            quaternion = composite(weights, self.deflection(*head_inputs))
            deflected = surface.deflect(normal, quaternion, self.annealing)
        if noise is not None:
            probes = surface.probe(self.sdf, points.detach(), samples.valid, noise, bool(self.cfg.loss.curvature))
            if landmarks is not None:
                drawn = landmarks.draw(points.shape[1], noise)
                point_errors = drawn.errors(*self.sdf(drawn.positions)[:2])
        return Render(
            rgb=self.cameras.expose(rgb, rays.images),
            opacity=opacity,
            depth=(weights * samples.distances).sum(-1) * rays.depth_per_distance,
            normal=normal,
            deflected_normal=deflected,
            quaternion=quaternion,
            angle=surface.angle_between(normal, deflected),
            foreground=rays.hit & samples.cross_surface(sdf),
            samples=samples,
            sdf=sdf,
            sdf_gradients=gradients,
            probes=probes,
            point_errors=point_errors,
        )


def build_model(
    cfg: Config, scene: Scene | None = None, step: int | None = None, facts: Mapping[str, Any] | None = None
) -> Model:
    """For the scene in cfg.data unless it is given, with the schedules at `step`, or else at their end."""
    torch.set_float32_matmul_precision("highest")  # TF32 would round positions by millimetres
    scene = scene or surface.load_scene(cfg.data)
    if facts and not scene.facts.items() <= facts.items() and not cfg.run.allow_changes:
        raise InputError("This is not the scene that the run was trained on. Check data.path.")
    model = Model(cfg, scene)
    model.set_step(cfg.steps if step is None else step)
    return model


def compute_losses(model: Model, render: Render, rays: Rays, coverage: Terms, noise: Noise) -> Terms:
    """The terms, named like their weights. `coverage` is the share of the global batch that has each input."""
    doubt = 0.0 if model.deflection is None else angle_gate(render.angle, 12.5, 15)  # the paper's ω
    return (
        photo_losses(model, render, rays, coverage, noise)
        | regularisers(model, render, rays, coverage, doubt)
        | geometry_losses(model, render, rays, coverage, doubt)
    )


def photo_losses(model: Model, render: Render, rays: Rays, coverage: Terms, noise: Noise) -> Terms:
    cfg, difference = model.cfg, render.rgb - rays.rgb
    error = difference.abs().mean(-1)
    if model.guided:
        gate = angle_gate(render.angle, cfg.deflection.color_slope, cfg.deflection.color_midpoint_degrees)
        error = error * (1 + cfg.deflection.color_gain * gate * render.foreground)
    errors = {"color": error, "color_mse": difference.square().mean(-1)}
    if rays.object_mask is not None:
        errors["mask"] = surface.mask_error(render.opacity, rays.object_mask)
    terms = {name: masked_mean(values, rays.usable, coverage["usable"]) for name, values in errors.items()}
    if cfg.loss.s3im:
        terms["s3im"] = surface.s3im_loss(torch.where(rays.usable[..., None], render.rgb, rays.rgb), rays.rgb, noise)
    return terms


def regularisers(model: Model, render: Render, rays: Rays, coverage: Terms, doubt: Tensor | float) -> Terms:
    assert render.probes is not None
    probes = render.probes
    gradients = torch.cat([render.sdf_gradients, probes.gradients[:, :, 1:]], 2)  # the samples, and a point anywhere
    roughness = surface.normal_change(probes.gradients, probes.neighbour_gradients).mean(-1) * render.foreground
    errors = {"eikonal": surface.eikonal_error(gradients, render.samples.valid), "smoothness": roughness}
    if model.cfg.loss.adaptive_smoothness:
        errors["adaptive_smoothness"] = (1 - doubt) * roughness
    if probes.laplacians is not None:
        errors["curvature"] = model.curvature_factor * probes.laplacians.abs()
    return {name: masked_mean(values, rays.hit, coverage["hit"]) for name, values in errors.items()}


def geometry_losses(model: Model, render: Render, rays: Rays, coverage: Terms, doubt: Tensor | float) -> Terms:
    cfg, with_prior, terms = model.cfg, rays.prior_mask & render.foreground, {}
    if model.closed:
        escaping = rays.prior_mask & ~render.foreground
        terms["enclosure"] = masked_mean(render.sdf[..., -1].relu(), escaping, coverage["prior"])
    if rays.prior_normal is not None:
        plain = surface.normal_error(render.normal, rays.prior_normal)
        deflected = surface.normal_error(render.deflected_normal, rays.prior_normal)
        terms["normal"] = masked_mean((1 - doubt) * plain + doubt * deflected, with_prior, coverage["prior"])
        if cfg.loss.plain_normal:
            in_camera = surface.normal_error(
                render.deflected_normal @ rays.rotations, rays.prior_normal @ rays.rotations
            )
            terms["plain_normal"] = masked_mean(in_camera, with_prior, coverage["prior"])
    if rays.prior_depth is not None:
        depths = render.depth, rays.prior_depth, with_prior
        terms["depth"] = surface.relative_depth_loss(*depths, 1 - doubt, coverage["prior"])
        if cfg.loss.plain_depth:
            terms["plain_depth"] = surface.relative_depth_loss(*depths, 1.0, coverage["prior"])
    if (expected := rays.expected_distance) is not None:
        within_bounds = (expected > rays.near) & (expected < rays.far)
        depth = (render.depth - expected * rays.depth_per_distance).abs() * within_bounds
        free_space, near_surface = surface.sensor_errors(
            render.sdf, render.samples.distances, expected, cfg.sensor_band
        )
        if rays.sensor_distance is None:
            error = (1 - doubt) * (depth + free_space + near_surface)
            terms["aligned_depth"] = masked_mean(error, expected > 0, coverage["prior"])
        else:
            for name, error in {"sensor_depth": depth, "free_space": free_space, "near_surface": near_surface}.items():
                terms[name] = masked_mean(error, expected > 0, coverage["sensor"])
    if render.point_errors is not None:
        terms["point_sdf"], terms["point_normal"] = render.point_errors
    return terms


def build_optimizer(model: Model, settings: OptimizerSettings) -> torch.optim.Optimizer:
    factors = {"table": settings.grid_lr_factor, "codes": settings.code_lr_factor}
    factors |= {"learned_blur": settings.density_lr_factor}
    factors |= {"pose_changes": settings.pose_lr_factor, "log_gains": settings.exposure_lr_factor}
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        kind = next((kind for kind in factors if name.endswith(kind)), "networks")
        groups.setdefault(kind, {"params": [], "lr": settings.lr * factors.get(kind, 1)})["params"].append(parameter)
    decay = 0 if settings.kind == "adam" else settings.weight_decay  # without decay, AdamW is Adam
    options: dict[str, Any] = {"betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": decay}
    if settings.kind == "lazy_adamw":
        return surface.LazyAdamW(groups.values(), model, **options)
    return torch.optim.AdamW(groups.values(), fused=True, **options)


def lr_factor(cfg: Config, step: int) -> float:
    cooling = ramp((1 - cfg.optimizer.cooldown_fraction, 1, 1, 0), step / cfg.steps)
    if cfg.optimizer.schedule == "steps":
        return cooling * toolkit.stepped_decay(step, cfg.steps, cfg.steps_per_level, cfg.optimizer.drops)
    return cooling * toolkit.exponential_decay(step, cfg.steps, cfg.optimizer.final_factor)


def new_view_renderer(model: Model, sampler: surface.Sampler) -> surface.Renderer:
    def render_rays(rays: Rays) -> Render:
        samples = sampler(model.sdf.distance, rays, model.beta)
        # A new view has no stored angles to unbias it by, so a first pass finds them.
        first = model(rays, samples, torch.zeros_like(rays.far))
        return model(rays, samples, first.angle) if model.unbiased else first

    return render_rays


def save_mesh(model: Model, scene: Scene, path: Path, views_path: Path, accelerator: Accelerator) -> dict[str, float]:
    """On the main process, returns the mesh's scores at 5 cm if the scene knows its true geometry."""
    options: dict[str, Any] = dict(model.cfg.mesh) | {"views_path": views_path, "accelerator": accelerator}
    result = surface.export_mesh(path, model.sdf, model.radiance, scene, **options)
    if scene.reference_points is None or not accelerator.is_main_process:
        return {}
    return surface.score_mesh(result, scene.reference_points)


def train(cfg: Config, compute_losses: Callable[..., Terms] = compute_losses) -> Model:
    """Fit the scene, and write mesh.ply into the run folder.

    A notebook can try other `compute_losses` without a copy of this file. Each term needs its weight in `cfg.loss`.
    """
    accelerator = toolkit.make_accelerator(cfg.run)
    scene, device = surface.load_scene(cfg.data), accelerator.device
    model = build_model(cfg, scene).to(device)
    views = surface.Views(scene, scene.training_frames, device, model.backdrop, cfg.stream)
    previewed = surface.Views(scene, scene.held_out_frames or scene.frames[:1], device, model.backdrop)
    if cfg.rays_per_image > views.fewest_pixels:
        raise InputError(f"rays_per_image exceeds an image's pixels. Set it to at most {views.fewest_pixels}.")
    if cfg.loss.aligned_depth and {"prior_depth", "prior_normal"} <= scene.maps and "sensor_depth" not in scene.maps:
        views.depth_fits = surface.align_depth_priors(views)
    landmarks = Landmarks.of(scene, device) if cfg.loss.point_sdf or cfg.loss.point_normal else None
    loader = toolkit.StepLoader(torch.arange(len(views)), accelerator, cfg)
    angle_map = surface.AngleMap(views, needed=model.deflection is not None)
    sampler = surface.make_sampler(cfg.sampler, cfg.density.kind, device)
    budget = surface.RayBudget(cfg.rays_per_image, cfg.sampler.samples_per_ray, min(views.fewest_pixels, 8192))
    exchange_tables = surface.TableExchange(model, accelerator)
    prepared, optimizer = accelerator.prepare(model, build_optimizer(model, cfg.optimizer))

    sample = torch.compile(sampler) if cfg.run.compile else sampler  # `prepare` has compiled the model
    losses_of = torch.compile(compute_losses) if cfg.run.compile else compute_losses

    state: dict[str, Any] = {"angle_map": angle_map, "sampler": sampler, "budget": budget}
    score = "val_psnr" if scene.held_out_frames else "training_view_psnr"

    def preview(run: Run) -> None:
        renderer = new_view_renderer(model, sampler)
        psnr = surface.preview_views(run.preview_path, renderer, previewed, cfg.preview_downscale, accelerator)
        run.report(**{score: psnr})
        run.show(run.preview_path)

    facts, scoring = scene.facts | scene.fingerprints, {"downscale": cfg.preview_downscale}
    with Run(cfg, accelerator, model, state=state, facts=facts, maximize=score, scoring=scoring) as run:
        run.say(f"{scene.describe()}\nGrid kernels: {model.sdf.grid.describe_backend()}")
        if views.depth_fits is not None:
            run.say(f"The depth priors of {int(views.depth_fits.any(1).sum())} of {len(views)} views were aligned.")
        if views.storage.type != device.type:
            run.say("The pixels stream from the host's memory, so each step waits for the device.")
        if cfg.run.compile:
            run.say("Compiling can take minutes: in the first step, and again when the guidance starts.")
        if model.buried_cameras:
            run.say(f"{model.buried_cameras} cameras would start in solid space, so the first surface is moved.")
        for step in run.steps():
            model.set_step(step)
            toolkit.scale_lr(optimizer, lr_factor(cfg, step))
            beta = model.beta.detach()
            sampler.refresh(model.sdf.distance, step, beta)
            batch = loader.batch(step)
            gain = cfg.deflection.sampling_gain if model.guided else 0
            pixels = angle_map.choose_pixels(batch.data, budget.rays, batch.noise, gain)  # (B, R)
            all_rays = views.rays(batch.data, pixels)
            coverage = accelerator.reduce(all_rays.coverage(), "mean")
            angles, foreground, counts = angle_map.at(pixels), torch.empty_like(pixels), torch.empty_like(pixels)

            optimizer.zero_grad()
            for part in loader.microbatches(batch, prepared):
                rays = model.cameras.move(all_rays.take(part.rows), step >= cfg.levels_end * cfg.steps)
                samples = sample(model.sdf.distance, rays, beta, part.noise)
                render = prepared(rays, samples, angles[part.rows], part.noise, landmarks)
                terms = losses_of(model, render, rays, coverage, part.noise)
                loss = sum(ramp(getattr(cfg.loss, name), step / cfg.steps) * term for name, term in terms.items())
                accelerator.backward(loss * part.share)
                angles[part.rows], foreground[part.rows] = render.angle, render.foreground
                counts[part.rows] = samples.counts + (model.background.samples if model.background else 0)
                run.log(loss=loss, **terms, beta=beta, angle_degrees=render.angle.mean().rad2deg())
                run.log(psnr=-10 * terms["color_mse"].clamp(min=1e-10).log10())
            exchange_tables()
            toolkit.guarded_step(optimizer, accelerator, cfg.optimizer.max_grad_norm)
            run.log(lr=cfg.optimizer.lr * lr_factor(cfg, step), levels=model.sdf.grid.active_levels)
            pixels, angles, foreground, counts = accelerator.gather((pixels, angles, foreground, counts))
            angle_map.update(pixels, angles, foreground)
            budget.update(counts.sum() / len(counts))

            model.set_step(step + 1)
            if run.every(cfg.eval_every, last=False):
                with run.interruptible():
                    preview(run)
            if run.every(cfg.mesh_every, last=False):
                with run.interruptible(), suppress(surface.NoSurfaceError):  # a young SDF may have none yet
                    path, views_path = (run.preview_path.with_suffix(suffix) for suffix in (".ply", ".mesh.png"))
                    run.report(**save_mesh(model, scene, path, views_path, accelerator))
        preview(run)
        run.report(**save_mesh(model, scene, run.folder / "mesh.ply", run.folder / "previews/mesh.png", accelerator))
        run.say(f"The mesh is {run.folder / 'mesh.ply'}")
        run.suggest("render")
    return model


def load_model(cfg: Config, device: torch.device) -> tuple[Model, Scene]:
    """The newest model of the run in run.dir, and its scene."""
    if cfg.run.dir is None or not cfg.run.dir.is_dir():
        raise InputError("This needs a trained run. Set run.dir to its folder.")
    scene = surface.load_scene(cfg.data)
    model = build_model(cfg, scene).to(device)
    model.set_step(toolkit.load_trained(model, cfg, scene.facts))
    return model, scene


def mesh(cfg: Config) -> None:
    """Export the run in run.dir to out: a .ply, .obj or .glb file, by default mesh.ply in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    model, scene = load_model(cfg, accelerator.device)
    path = toolkit.check_out(cfg.out or cfg.in_run("mesh.ply"), cfg.run.dir)
    scores = save_mesh(model, scene, path, cfg.in_run(f"previews/{path.stem}.png"), accelerator)
    if accelerator.is_main_process:
        show(scores | {"The mesh is": path})


def render(cfg: Config) -> None:
    """Write the run's held-out views, their PSNR and SSIM, and a fly-through into out, by default its renders/."""
    accelerator = toolkit.make_accelerator(cfg.run)
    model, scene = load_model(cfg, accelerator.device)
    sampler = surface.make_sampler(cfg.sampler, cfg.density.kind, accelerator.device)
    sampler.catch_up(model.sdf.distance, model.beta)
    held_out = surface.Views(scene, scene.held_out_frames, accelerator.device, model.backdrop)
    out = cfg.out or cfg.in_run("renders")
    scores = surface.save_renders(out, new_view_renderer(model, sampler), scene, held_out, cfg.render, accelerator)
    if accelerator.is_main_process:
        show(scores | {"The pictures are in": out})


def evaluate(cfg: Config) -> None:
    """Score the run's mesh, or evaluate.mesh, against evaluate.reference."""
    if toolkit.make_accelerator(cfg.run).is_main_process:
        show(surface.evaluate_mesh(cfg.evaluate, cfg.data, cfg.run.dir, cfg.out))


def inspect(cfg: Config) -> None:
    """Say what data.path holds and what looks wrong, and draw it into out, by default scene.png."""
    if toolkit.make_accelerator(cfg.run).is_main_process:
        print(surface.inspect_scene(surface.load_scene(cfg.data), cfg.out or Path("scene.png")))


def prepare(cfg: Config) -> None:
    """Make a scene with priors in the folder out, from the video, photos or posed scene in data.path."""
    accelerator = toolkit.make_accelerator(cfg.run)
    if accelerator.is_main_process:
        scene = surface.prepare_scene(cfg.data, cfg.out, cfg.prepare, accelerator.device, cfg.run.seed)
        print(f"{scene.describe()}\nTrain on it with data.path={cfg.out}")


def show(results: Mapping[str, object]) -> None:
    for name, value in results.items():
        print(name, f"{value:.4g}" if isinstance(value, float) else value)


if __name__ == "__main__":
    toolkit.main(train, prepare, inspect, mesh, render, evaluate)
