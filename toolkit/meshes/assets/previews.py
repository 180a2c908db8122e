"""An asset in its run's report."""

import os
import zlib
from pathlib import Path

import numpy as np
import trimesh

from toolkit.common.errors import InputError
from toolkit.common.results import Results
from toolkit.meshes.assets.files import AssetFiles
from toolkit.meshes.assets.upright import Placement
from toolkit.meshes.files import as_glb
from toolkit.scenes.scene import Scene
from toolkit.training.report import write_report
from toolkit.training.report.records import AssetPreview, read_runs, transform_file


def show_in_report(
    run_folder: Path, upright: trimesh.Trimesh, files: AssetFiles, scene: Scene, placement: Placement
) -> None:
    """The run keeps a copy for each place that was exported to, as the asset itself may be anywhere."""
    path, run = files.path.resolve(), run_folder.resolve()
    name = str(path.relative_to(run) if path.is_relative_to(run) else path)
    mark = "" if name == "asset.glb" else f"-{zlib.crc32(os.fsencode(name)):08x}"
    preview = AssetPreview(run_folder / f"previews/asset{mark}.glb")
    to_upright = (placement.from_cube @ np.linalg.inv(scene.to_world)).tolist()
    about = {"input_to_file": to_upright, "input_to_upright": to_upright, "scale_from": placement.scale_from}
    previews = Results(run_folder / "previews", "preview of an asset")
    try:
        previews.write_json(transform_file(preview.path), about | {"name": name})
        for target, content in ((preview.path, as_glb(upright, unlit=True)), (preview.plan, files.plan.read_bytes())):
            with previews.writing(target) as partial:
                partial.write_bytes(content)
        write_report(run_folder / "report.html", read_runs([run_folder]))
    except (InputError, OSError) as error:  # a colleague's run may be read-only
        print(f"note: the run's report does not show this asset: {error}")
