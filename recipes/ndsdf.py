"""ND-SDF (Tang et al., ICLR 2025): a room's surface from posed photos and imperfect depth and normal priors.

A second field learns the rotation that carries each rendered normal onto its prior. A large angle marks a
prior that is wrong, usually at a thin part, and shifts the effort there from the priors to the photos.
"""

# Shapes: B images, R rays per image, S samples per ray.

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

import toolkit
from toolkit import Adjustable, InputError, Noise, RecipeConfig, Run, Settings, Weight, masked_mean, ramp, surface
from toolkit.surface import Rays, Render, Scene, angle_gate, composite

Fraction = Annotated[float, Field(ge=0, le=1)]


class Deflection(Settings):
    enabled: bool = True
    """false trusts the priors everywhere: the plain-prior baseline."""
    head: surface.HeadSettings = surface.HeadSettings(width=32, code_size=0)
    anneal_end: Fraction = 0.15
    """The fraction of the run over which the rotation fades in. The next three mechanisms start after it."""
    sampling_gain: NonNegativeFloat = 4.0
    """Pixels with a large angle are chosen up to 1 + this times as often."""
    color_gain: NonNegativeFloat = 2.0
    """Their colour loss counts up to 1 + this times as much."""
    unbias: bool = True
    """Their VolSDF density is unbiased, so that rays can pass close to a thin part."""


class Losses(Settings):
    # The depth prior lays out the room, then the photos grow its thin parts, then the priors flatten what
    # reflections and pose errors have dented.
    color: Weight = (0.4, 0.6, 1.0, 0.2)
    """L1 against the photos. Each weight is a number, or [start, end, first, last] to ramp over the run."""
    normal: Weight = 0.025
    """Against the normal prior, through the deflected normal where the angle is large."""
    depth: Weight = (0.1, 0.15, 1.0, 0.1)
    """Against the depth prior after a scale and shift per image, and less where the angle is large."""
    eikonal: Weight = 0.005
    """Keeps the SDF's slope at 1."""
    smoothness: Weight = 0.001
    """Keeps neighbouring normals alike."""
    curvature: Weight = 0.0
    """The Laplacian's size. It also warms up over the first level, and falls as finer levels come in."""
    enclosure: Weight = 0.2
    """Makes a ray that crosses no surface end in solid. The priors cannot reach a wall beyond the bounds."""
    sensor_depth: Weight = 1.0
    """L1 between rendered and measured depth."""
    free_space: Weight = 1.0
    """Against solid samples in front of a measured surface."""
    near_surface: Weight = 1.0
    """Ties the SDF to the measurement for samples within sensor_band of it."""


class Config(RecipeConfig):
    steps: PositiveInt = 3000
    batch_size: PositiveInt = 8
    """Images per step, over all processes."""
    rays_per_image: PositiveInt = 64
    """Pixels rendered from each of them."""
    lr: PositiveFloat = 1e-2
    """AdamW's first learning rate."""
    grid_lr_factor: PositiveFloat = 1.0
    """The hash table's rate, as a multiple of lr."""
    code_lr_factor: PositiveFloat = 0.1
    """The appearance codes' rate, as a multiple of lr. Quick codes explain a photo without the right geometry."""
    density_lr_factor: PositiveFloat = 0.1
    """The rate of the density's blur where that is learned, as a multiple of lr."""
    final_lr_factor: PositiveFloat = 0.1
    """All rates decay exponentially to this share."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's, on every parameter."""
    initial_levels: PositiveInt = 4
    """Grid levels that are active from the start."""
    levels_end: Fraction = 0.15
    """The fraction of the run by which all levels are active."""
    sensor_band: PositiveFloat = 0.02
    """How far from a measured surface a sample counts as near it, where the scene spans 2."""
    preview_every: Adjustable[PositiveInt | None] = 1000
    """Steps between renders of the held-out views."""
    mesh_every: Adjustable[PositiveInt | None] = None
    """Steps between meshes. One is always made at the end."""
    data: surface.SceneSettings = surface.SceneSettings()
    grid: surface.GridSettings = surface.GridSettings()
    sdf: surface.SdfSettings = surface.SdfSettings()
    radiance: surface.HeadSettings = surface.HeadSettings()
    density: surface.DensitySettings = surface.DensitySettings()
    sampler: surface.SamplerSettings = surface.SamplerSettings()
    deflection: Deflection = Deflection()
    loss: Losses = Losses()
    mesh: Adjustable[surface.MeshSettings] = surface.MeshSettings()


class Room(nn.Module):
    def __init__(self, cfg: Config, scene: Scene) -> None:
        super().__init__()
        self.cfg = cfg
        images, features = len(scene.split(cfg.data.held_out)[0]), cfg.sdf.features
        self.sdf = surface.SignedDistanceField(surface.HashGrid(**dict(cfg.grid)), **dict(cfg.sdf))
        self.sdf.clear_space_around(torch.tensor(scene.camera_centres, dtype=torch.float32))
        self.radiance = surface.RadianceField(images, features, **dict(cfg.radiance))
        density = surface.NeuSDensity if cfg.density.kind == "neus" else surface.VolSDFDensity
        self.density = density(cfg.density.beta, cfg.density.final_beta, cfg.density.schedule_power)
        self.deflection = None
        if cfg.deflection.enabled and scene.frames[0].prior_normal is not None:
            self.deflection = surface.DeflectionField(images, features, **dict(cfg.deflection.head))
        self.set_step(cfg.steps)

    def set_step(self, step: int) -> None:
        """Move the model's schedules to where they are after `step` steps."""
        cfg, self.progress = self.cfg, step / self.cfg.steps
        steps_per_level = cfg.levels_end * cfg.steps / cfg.grid.levels
        grid, anneal_end = self.sdf.grid, cfg.deflection.anneal_end
        grid.set_progress(step, steps_per_level, cfg.initial_levels)
        self.curvature_factor = (
            step / steps_per_level if step < steps_per_level else grid.growth ** (1 - grid.annealed_level)
        )
        self.annealing = ramp((0, anneal_end, 0, 1), self.progress)
        self.guided = self.deflection is not None and self.progress > anneal_end
        unbiased = self.guided and cfg.deflection.unbias and cfg.density.kind == "volsdf"
        self.unbiasing = ramp((anneal_end, max(anneal_end, 0.5), 0, 1), self.progress) if unbiased else 0

    def forward(self, rays: Rays, distances: Tensor, known_angles: Tensor, noise: Noise | None = None) -> Render:
        """Render rays at `distances` (B, R, S), given each ray's deflection angle (B, R) from earlier."""
        points = rays.points_at(distances)  # (B, R, S, 3)
        sdf, gradients, features = self.sdf(points)
        normals = F.normalize(gradients, dim=-1)
        cosines = (normals * rays.directions[:, :, None]).sum(-1)
        sharpened = sdf
        if self.unbiasing:
            sharpened = surface.unbias(sdf, cosines, self.unbiasing * angle_gate(known_angles, 25, 10)[..., None])
        weights = surface.compositing_weights(self.density(sharpened, cosines, distances, rays.far, self.progress))

        head_inputs = (torch.cat([points, normals, features], -1), rays.directions, rays.images)
        deflected = normal = F.normalize(composite(weights, normals), dim=-1, eps=1e-6)  # (B, R, 3)
        if self.deflection is not None:
            deflected = surface.deflect(normal, composite(weights, self.deflection(*head_inputs)), self.annealing)
        return Render(
            rgb=composite(weights, self.radiance(*head_inputs)),
            depth=(weights * distances).sum(-1) * rays.depth_per_distance,
            normal=normal,
            deflected_normal=deflected,
            angle=surface.angle_between(normal, deflected),
            foreground=(sdf > 0).any(-1) & (sdf < 0).any(-1),
            distances=distances,
            sdf=sdf,
            sdf_gradients=gradients,
            probes=None if noise is None else surface.probe(self.sdf, points, noise, bool(self.cfg.loss.curvature)),
        )


def build_model(cfg: Config, scene: Scene) -> Room:
    torch.set_float32_matmul_precision("highest")  # TF32 would round positions by millimetres
    return Room(cfg, scene)


def compute_losses(
    room: Room, render: Render, rays: Rays, coverage: dict[str, Tensor], cfg: Config
) -> dict[str, Tensor]:
    """The terms, named like their weights. `coverage` is the share of the global batch that has each input."""
    assert render.probes is not None
    probes, foreground = render.probes, render.foreground
    color_error = (render.rgb - rays.rgb).abs().mean(-1)
    if room.guided:
        color_error = color_error * (1 + cfg.deflection.color_gain * angle_gate(render.angle, 25, 15) * foreground)
    normal_change = surface.normal_change(probes.gradients, probes.neighbour_gradients)  # (B, R, 2)
    terms = {
        "color": color_error.mean(),
        "eikonal": surface.eikonal_loss(torch.cat([render.sdf_gradients, probes.gradients[:, :, 1:]], 2)),
        "smoothness": (normal_change.mean(-1) * foreground).mean(),
    }
    if probes.laplacians is not None:
        terms["curvature"] = room.curvature_factor * probes.laplacians.abs().mean()

    doubt = 0.0 if room.deflection is None else angle_gate(render.angle, 12.5, 15)  # the paper's ω
    with_prior = rays.prior_mask & foreground
    terms["enclosure"] = masked_mean(render.sdf[..., -1].relu(), rays.prior_mask & ~foreground, coverage["prior"])
    if rays.prior_normal is not None:
        plain = surface.normal_error(render.normal, rays.prior_normal)
        deflected = surface.normal_error(render.deflected_normal, rays.prior_normal)
        terms["normal"] = masked_mean((1 - doubt) * plain + doubt * deflected, with_prior, coverage["prior"])
    if rays.prior_depth is not None:
        terms["depth"] = surface.relative_depth_loss(
            render.depth, rays.prior_depth, with_prior, 1 - doubt, coverage["prior"]
        )
    if (measured := rays.sensor_distance) is not None:
        depth_error = (render.depth - measured * rays.depth_per_distance).abs()
        terms["sensor_depth"] = masked_mean(depth_error, measured > 0, coverage["sensor"])
        terms["free_space"], terms["near_surface"] = surface.sensor_losses(
            render.sdf, render.distances, measured, cfg.sensor_band, coverage["sensor"]
        )
    return terms


def build_optimizer(room: Room, cfg: Config) -> torch.optim.Optimizer:
    factors = {"table": cfg.grid_lr_factor, "codes": cfg.code_lr_factor, "learned_blur": cfg.density_lr_factor}
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in room.named_parameters():
        kind = next((kind for kind in factors if name.endswith(kind)), "networks")
        groups.setdefault(kind, {"params": [], "lr": cfg.lr * factors.get(kind, 1)})["params"].append(parameter)
    return torch.optim.AdamW(groups.values(), betas=(0.9, 0.99), eps=1e-15, weight_decay=cfg.weight_decay, fused=True)


def save_preview(room: Room, sampler: surface.CachedSampler, scene: Scene, path: Path) -> dict[str, float]:
    """Render the held-out frames, and return their PSNR."""

    def render_view(rays: Rays) -> Render:
        distances = sampler(room.sdf.distance, rays, room.density.width(room.progress))
        # A new view has no stored angles to unbias it by, so a first pass finds them.
        render = room(rays, distances, torch.zeros_like(rays.far))
        return room(rays, distances, render.angle) if room.unbiasing else render

    _, frames = scene.split(room.cfg.data.held_out)
    device = room.sdf.grid.table.device
    return {"psnr": surface.preview_views(path, render_view, frames, scene.box, device)} if frames else {}


def save_mesh(room: Room, scene: Scene, path: Path, views_path: Path) -> dict[str, float]:
    """Returns the mesh's scores at 5 cm, if the scene knows its true geometry."""
    result = surface.export_mesh(path, room.sdf, room.radiance, scene, **dict(room.cfg.mesh), views_path=views_path)
    return {} if scene.reference_points is None else surface.score_mesh(result, scene.reference_points)


def train(cfg: Config) -> Room:
    """Fit the scene, and write mesh.ply into the run folder."""
    if cfg.run.compile:
        raise InputError("This recipe has not been tested with torch.compile. Set run.compile=false.")
    accelerator = toolkit.make_accelerator(cfg.run)
    scene = surface.load_scene(cfg.data.path)
    training_frames, held_out = scene.split(cfg.data.held_out)
    views = surface.Views(training_frames, scene.box, accelerator.device)
    if cfg.rays_per_image > views.fewest_pixels:
        raise InputError(f"rays_per_image exceeds an image's pixels. Set it to at most {views.fewest_pixels}.")
    loader = toolkit.StepLoader(torch.arange(len(views)), accelerator, cfg)
    angle_map = surface.AngleMap(views)
    sampler = surface.CachedSampler(accelerator.device, **dict(cfg.sampler))
    room = build_model(cfg, scene).to(accelerator.device)
    model, optimizer = accelerator.prepare(room, build_optimizer(room, cfg))

    state: dict[str, Any] = {"angle_map": angle_map, "sampler": sampler}
    with Run(cfg, accelerator, room, state=state, facts=scene.facts, maximize="psnr" if held_out else None) as run:
        run.say(f"{scene.describe()}\nGrid kernels: {room.sdf.grid.backend}")
        for step in run.steps():
            room.set_step(step)
            toolkit.scale_lr(optimizer, toolkit.exponential_decay(step, cfg.steps, cfg.final_lr_factor))
            sampler.refresh(room.sdf.distance, step)
            batch = loader.batch(step)
            gain = cfg.deflection.sampling_gain if room.guided else 0
            pixels = angle_map.choose_pixels(batch.data, cfg.rays_per_image, batch.noise, gain)  # (B, R)
            all_rays = views.rays(batch.data, pixels)
            coverage = accelerator.reduce(all_rays.coverage(), "mean")
            angles, foreground = angle_map.angles[pixels], torch.empty_like(pixels)

            optimizer.zero_grad()
            for part in loader.microbatches(batch, model):
                rays, beta = all_rays.take(part.rows), room.density.width(room.progress)
                distances = sampler(room.sdf.distance, rays, beta, part.noise)
                render = model(rays, distances, angles[part.rows], part.noise)
                terms = compute_losses(room, render, rays, coverage, cfg)
                loss = sum(ramp(getattr(cfg.loss, name), room.progress) * term for name, term in terms.items())
                accelerator.backward(loss * part.share)
                angles[part.rows], foreground[part.rows] = render.angle, render.foreground
                run.log(loss=loss, **terms, beta=beta, angle_degrees=render.angle.mean().rad2deg())
            run.log(skipped_updates=~toolkit.guarded_step(optimizer, accelerator))
            angle_map.update(*accelerator.gather((pixels, angles, foreground)))

            room.set_step(step + 1)
            stem = run.folder / f"previews/step-{step + 1:08d}"
            preview_due, mesh_due = (run.every(steps, last=False) for steps in (cfg.preview_every, cfg.mesh_every))
            if accelerator.is_main_process and (preview_due or mesh_due):
                with run.interruptible(), suppress(surface.NoSurfaceError):  # a young SDF may have none yet
                    if preview_due:
                        run.report(**save_preview(room, sampler, scene, stem.with_suffix(".png")))
                    if mesh_due:
                        run.report(**save_mesh(room, scene, stem.with_suffix(".ply"), stem.with_suffix(".mesh.png")))
        if accelerator.is_main_process:
            run.report(**save_preview(room, sampler, scene, run.folder / f"previews/step-{cfg.steps:08d}.png"))
            run.report(**save_mesh(room, scene, run.folder / "mesh.ply", run.folder / "previews/mesh.png"))
            run.say(f"The mesh is {run.folder / 'mesh.ply'}")
    return room


def mesh(cfg: Config) -> None:
    """Export the run in run.dir to out: a .ply, .obj or .glb file, by default mesh.ply in the run folder."""
    accelerator = toolkit.make_accelerator(cfg.run)
    if cfg.run.dir is None or not cfg.run.dir.is_dir():
        raise InputError("mesh needs a trained run. Set run.dir to its folder.")
    if accelerator.is_main_process:
        scene = surface.load_scene(cfg.data.path)
        room = build_model(cfg, scene).to(accelerator.device)
        room.set_step(toolkit.load_trained(room, cfg, scene.facts))
        path = cfg.out or cfg.run.dir / "mesh.ply"
        scores = save_mesh(room, scene, path, cfg.run.dir / "previews" / f"{path.stem}.png")
        print(f"The mesh is {path}", *(f"{name} {value:.4g}" for name, value in scores.items()), sep="\n")


if __name__ == "__main__":
    toolkit.main(train, mesh)
