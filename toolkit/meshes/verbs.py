"""A recipe's verbs `mesh`, `export`, `depth` and `evaluate`. Call them on all processes; the main one prints."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.results import check_out, run_folder_of
from toolkit.common.sharing import on_main_process
from toolkit.meshes.assets.export import export_asset
from toolkit.meshes.assets.files import AssetFiles
from toolkit.meshes.depth_export import export_depth
from toolkit.meshes.evaluation import evaluate_mesh
from toolkit.meshes.evaluation.scores import score_mesh
from toolkit.meshes.export import export_mesh, seen_surface, take_colors
from toolkit.meshes.field import Field
from toolkit.meshes.settings import EvaluateSettings, ExportSettings, MeshSettings
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.training.report import write_report
from toolkit.training.report.records import read_runs
from toolkit.training.report.scores import keep_scores
from toolkit.training.settings import RunSettings
from toolkit.training.step.accelerator import make_accelerator

_EARLIER_COLORS = "The colours come from the run's mesh.ply, or else from its radiance field."


def export_and_score(
    path: Path,
    field: Field,
    scene: Scene,
    settings: MeshSettings,
    views_path: Path,
    accelerator: Accelerator,
    earlier: Path | None = None,
) -> dict[str, float]:
    """Write the surface that the cameras saw, in the input's coordinates, and shaded views of it.

    On the main process, returns the mesh's scores at 5 cm if the scene knows its true geometry.
    """
    mesh = export_mesh(path, field, scene, settings, views_path, accelerator, earlier)
    if scene.reference_points is None or not accelerator.is_main_process:
        return {}
    return score_mesh(mesh, scene.reference_points)


def mesh_verb(
    field: Field,
    scene: Scene,
    settings: MeshSettings,
    run_folder: Path,
    out: Path | None,
    accelerator: Accelerator,
) -> None:
    """Write the whole surface to `out`, by default the run's mesh.ply."""
    path = check_out(out or _default(run_folder / "mesh.ply", scene), run_folder)
    own = run_folder / "mesh.ply"
    namesake = path.stem == own.stem and path.resolve() != own.resolve()  # the report shows mesh.png beside its scores
    views_path = run_folder / f"previews/{'other-' * namesake}{path.stem}.png"
    scores = export_and_score(path, field, scene, settings, views_path, accelerator, own)
    if accelerator.is_main_process:
        if path.resolve() == own.resolve() and (trained := run_folder_of(run_folder)):
            with suppress(InputError):  # a report that the user has edited stays
                write_report(trained / "report.html", read_runs([trained]))
        scene.say_if_without_photos(_EARLIER_COLORS)
        _print_results(scores | {"The mesh is": path})


def export_verb(
    field: Field,
    scene: Scene,
    meshing: MeshSettings,
    settings: ExportSettings,
    run_folder: Path,
    out: Path | None,
    accelerator: Accelerator,
) -> None:
    """Write the upright, decimated and textured asset to `out`, by default the run's asset.glb."""
    path = out or _default(run_folder / "asset.glb", scene)
    files = on_main_process(accelerator, lambda: AssetFiles(check_out(path, run_folder), scene.has_photos))
    mesh, cell = seen_surface(field, scene, meshing, accelerator)

    def finish() -> None:
        if not scene.has_photos:
            scene.say_if_without_photos(f"The asset has no texture. {_EARLIER_COLORS}")
            take_colors(mesh, cell, run_folder / "mesh.ply", scene)
        said = export_asset(files, mesh, cell, field, scene, settings, run_folder_of(run_folder), meshing.guesses)
        print(*said, sep="\n")

    on_main_process(accelerator, finish)


def depth_verb(scene: Scene, run: RunSettings, out: Path) -> None:
    """Write a prepared scene's depth maps, their cameras and a dense point cloud into the folder `out`."""
    if make_accelerator(run, auto_compile=False).is_main_process:
        print(f"{export_depth(scene, out):,} points and their depth maps are in {out}")


def evaluate_verb(settings: EvaluateSettings, data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    """Score a mesh against a reference, and print the scores."""
    if make_accelerator(run, auto_compile=False).is_main_process:
        _print_results(results := evaluate_mesh(settings, data, run.dir, out))
        if run.dir and (mesh := Path(results["mesh"])).is_relative_to(run.dir):  # another's mesh is not its result
            how = {key: results.pop(key) for key in ("reference", "protocol", "threshold")}
            name = mesh.relative_to(run.dir).as_posix()
            keep_scores(run.dir, name.removesuffix(".ply"), results, how | {"cameras": settings.cameras}, [name])


def _default(path: Path, scene: Scene) -> Path:
    return path if scene.has_photos else path.with_stem(f"{path.stem}-without-photos")


def _print_results(results: Mapping[str, object]) -> None:
    for name, value in results.items():
        print(name, f"{value:.4g}" if isinstance(value, float) else value)
