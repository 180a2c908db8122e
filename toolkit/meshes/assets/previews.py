"""An asset in its run's report."""

from pathlib import Path

import trimesh

from toolkit.common.errors import InputError
from toolkit.common.results import Results
from toolkit.meshes.assets.files import AssetFiles
from toolkit.meshes.assets.upright import Placement
from toolkit.meshes.files import as_glb
from toolkit.scenes.scene import Scene
from toolkit.training.report import write_report
from toolkit.training.report.records import ASSET_PREVIEW, read_runs


def show_in_report(
    run_folder: Path, upright: trimesh.Trimesh, files: AssetFiles, scene: Scene, placement: Placement
) -> None:
    """The run keeps a copy, as the asset itself may be anywhere."""
    if not scene.has_photos and (run_folder / "previews" / ASSET_PREVIEW).exists():
        return
    previews = Results(run_folder / "previews", "preview of an asset")
    try:
        for name, content in (
            (ASSET_PREVIEW, as_glb(upright, unlit=True)),
            ("floor-plan.png", files.plan.read_bytes()),
        ):
            with previews.writing(previews.folder / name) as partial:
                partial.write_bytes(content)
        write_report(run_folder / "report.html", read_runs([run_folder]))
    except (InputError, OSError) as error:  # a colleague's run may be read-only
        print(f"note: the run's report does not show this asset: {error}")
