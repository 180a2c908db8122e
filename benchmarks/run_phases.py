"""Where a whole run spends its time, from its first import to its asset.

A phase's floor is the part of it that a library must do in any case, timed alone. Those that search or solve have none.
"""

import io
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from timing import now

import toolkit
from toolkit import scenes, surface
from toolkit.meshes import export, extraction
from toolkit.recipes import ndsdf
from toolkit.scenes import prepared, runs
from toolkit.scenes.fusion import whole_scene

PHASES: dict[str, list[tuple[Any, str]]] = {
    "loading": [
        (runs, "load_as_trained"),
        (prepared, "save_scene"),
        (surface, "training_views"),
        (whole_scene.Thumbnails, "of"),
    ],
    "posing": [(runs, "prepare_scene")],
    "stereo": [(whole_scene, "measure_depth"), (whole_scene, "with_gaps_filled")],
    "aligning": [(whole_scene, "register_sensor"), (whole_scene, "correct_priors")],
    "fusing": [(whole_scene, "DepthMaps"), (whole_scene, "build_volume")],
    "thin parts": [(whole_scene, name) for name in ("fused_depths", "find_thin_parts", "with_thin_parts")],
    "previews": [(surface.Previews, "report"), (export, "save_mesh_views"), (prepared, "draw_start")],
    "meshing": [(export, "extract_surface")],
    "culling": [(export, "supported_faces")],
    "colouring": [(export, "_photo_colors")],
    "report": [(toolkit.Run, "__exit__")],
    "marching cubes": [(extraction, "marching_cubes")],
}
# Any optimizer imports PyTorch's compiler.
_UNAVOIDABLE_IMPORTS = "import torch, accelerate, torch._dynamo"
_ALL_IMPORTS = "import torch._dynamo; from toolkit.recipes import ndsdf; from toolkit.meshes import *"


def show_run_phases(words: list[str], out: Path, device: torch.device, step_floor: float | None) -> None:
    """`step_floor` is in seconds."""
    seconds: Counter[str] = Counter()

    def timed(phase: str, function: Callable) -> Callable:
        def wrapper(*arguments: Any, **named: Any) -> Any:
            started, result = now(device), function(*arguments, **named)
            seconds[phase] += now(device) - started  # type: ignore[assignment]
            return result

        return wrapper

    def steps(run: toolkit.Run, all_steps: Callable = toolkit.Run.steps) -> Any:
        started = now(device)
        yield from all_steps(run)
        seconds["steps"] += now(device) - started  # type: ignore[assignment]

    for name, more in (("compiling", ["steps=20", "mesh.resolution=32"]), ("timed", [])):
        cfg = toolkit.load_config(ndsdf.Config, [*words, *more, f"run.dir={out / name}"])
        with ExitStack() as stack, redirect_stdout(io.StringIO()):
            stack.enter_context(patch.dict(os.environ, XDG_CACHE_HOME=str(out / f"{name}-cache")))
            stack.enter_context(patch.object(toolkit.Run, "steps", steps))
            for phase, places in PHASES.items():
                for owner, function in places:
                    stack.enter_context(patch.object(owner, function, timed(phase, getattr(owner, function))))
            seconds.clear()
            timed("all", ndsdf.train)(cfg)
        timed("export", ndsdf.export)(toolkit.load_config(ndsdf.Config, [f"run.dir={out / name}"], trained=True))

    decoding = _seconds_to_decode(scenes.load_scene(cfg.data)) if "posing" not in seconds else None
    floors = {"imports": _seconds_to_run(_UNAVOIDABLE_IMPORTS)}
    floors |= {"loading": decoding, "colouring": decoding} if decoding else {}
    floors |= {"meshing": seconds.pop("marching cubes")} | ({"steps": cfg.steps * step_floor} if step_floor else {})
    total, exporting = seconds.pop("all"), seconds.pop("export")
    rows = {"imports": _seconds_to_run(_ALL_IMPORTS), **seconds, "rest": total - seconds.total()}
    rows["export"] = exporting
    print(f"\n{'A run':12}{'s':>6}{'floor s':>9}")
    for phase, spent in rows.items():
        print(f"{phase:12}{spent:6.1f}" + (f"{floors[phase]:9.1f}" if phase in floors else ""))


def _seconds_to_run(code: str) -> float:
    started = time.perf_counter()
    # -P keeps the working directory off the path: a checkout's toolkit/ holds no recipes.
    subprocess.run([sys.executable, "-P", "-c", f"import gc, os; gc.disable(); {code}; os._exit(0)"], check=True)
    return time.perf_counter() - started


def _seconds_to_decode(scene: scenes.Scene) -> float:
    photos = [frame.shot.photo for frame in scene.frames if frame.shot and isinstance(frame.shot.photo, Path)]
    started = time.perf_counter()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda path: Image.open(path).load(), photos))
    return time.perf_counter() - started
