"""The bodies of a recipe's verbs other than `train`. Call them on all processes; the main one prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from toolkit.common.results import check_out
from toolkit.surface.cameras.views import Views
from toolkit.surface.fields.heads import RadianceField
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.meshes.evaluation import evaluate_mesh
from toolkit.surface.meshes.evaluation.scores import score_mesh
from toolkit.surface.meshes.export import export_mesh
from toolkit.surface.pictures.inspection import inspect_scene
from toolkit.surface.pictures.new_views import save_renders
from toolkit.surface.rendering.render import Renderer
from toolkit.surface.scenes import load_scene
from toolkit.surface.scenes.preparing import prepare_scene
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.settings import MeshSettings, SceneSettings
from toolkit.surface.verb_settings import EvaluateSettings, PrepareSettings, RenderSettings
from toolkit.training.settings import RunSettings
from toolkit.training.step.accelerator import make_accelerator


def export_and_score(
    path: Path,
    sdf: SignedDistanceField,
    radiance: RadianceField,
    scene: Scene,
    settings: MeshSettings,
    views_path: Path,
    accelerator: Accelerator,
) -> dict[str, float]:
    """`export_mesh`. On the main process, returns the mesh's scores at 5 cm if the scene knows its true geometry."""
    options: dict[str, Any] = dict(settings) | {"views_path": views_path, "accelerator": accelerator}
    mesh = export_mesh(path, sdf, radiance, scene, **options)
    if scene.reference_points is None or not accelerator.is_main_process:
        return {}
    return score_mesh(mesh, scene.reference_points)


def mesh_verb(
    sdf: SignedDistanceField,
    radiance: RadianceField,
    scene: Scene,
    settings: MeshSettings,
    run_folder: Path,
    out: Path | None,
    accelerator: Accelerator,
) -> None:
    path = check_out(out or run_folder / "mesh.ply", run_folder)
    views_path = run_folder / f"previews/{path.stem}.png"
    scores = export_and_score(path, sdf, radiance, scene, settings, views_path, accelerator)
    if accelerator.is_main_process:
        _print_results(scores | {"The mesh is": path})


def render_verb(
    renderer: Renderer,
    scene: Scene,
    backdrop: float | None,
    settings: RenderSettings,
    out: Path,
    accelerator: Accelerator,
) -> None:
    held_out = Views(scene, scene.held_out_frames, accelerator.device, backdrop)
    scores = save_renders(out, renderer, scene, held_out, settings, accelerator)
    if accelerator.is_main_process:
        _print_results(scores | {"The pictures are in": out})


def evaluate_verb(settings: EvaluateSettings, data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    if make_accelerator(run).is_main_process:
        _print_results(evaluate_mesh(settings, data, run.dir, out))


def inspect_verb(data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    if make_accelerator(run).is_main_process:
        print(inspect_scene(scene := load_scene(data), out or Path("scene.png")))
        if scene.cell:
            print(f"Training would fuse its depth in cells of {scene.cell * scene.scale:.2g} (data.fusion.cell_size).")


def prepare_verb(settings: PrepareSettings, data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    if (accelerator := make_accelerator(run)).is_main_process:
        scene = prepare_scene(data, out, settings, accelerator.device, run.seed)
        print(f"{scene.describe()}\nTrain on it with data.path={out}")


def _print_results(results: Mapping[str, object]) -> None:
    for name, value in results.items():
        print(name, f"{value:.4g}" if isinstance(value, float) else value)
