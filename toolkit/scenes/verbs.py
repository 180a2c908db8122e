"""The bodies of a recipe's verbs `inspect` and `prepare`. Call them on all processes; the main one works."""

from pathlib import Path

from toolkit.common.files import writing_to
from toolkit.common.sharing import OnAll, led_by_main_process
from toolkit.scenes.inspection import inspect_scene
from toolkit.scenes.loading import load_scene
from toolkit.scenes.prepared import is_usable, make_prepared, shared_place
from toolkit.scenes.preparing import prepare_scene
from toolkit.scenes.settings import PrepareSettings, SceneSettings
from toolkit.training.settings import RunSettings
from toolkit.training.step.accelerator import make_accelerator

_APPLIED_ONCE = {"path", "images", "every", "downscale", "ignore", "max_depth", "object_masks", "bounds_scale", "crop"}


def inspect_verb(data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    """Print what the capture holds and what looks wrong, and draw it into `out`."""
    if make_accelerator(run, auto_compile=False).is_main_process:
        print(inspect_scene(scene := load_scene(data), out or Path("scene.png")))
        if scene.cell:
            size = "about " * scene.cell_is_guess + scene.in_units(scene.cell)
            print(f"Training would fuse its depth in cells of {size} (data.fusion.cell_size).")


def prepare_verb(settings: PrepareSettings, data: SceneSettings, run: RunSettings, out: Path | None) -> None:
    """Write the capture with its poses and priors into `out`, and there the prepared scene that its runs share."""
    accelerator = make_accelerator(run, auto_compile=False)

    def prepare(on_all: OnAll) -> None:
        prepare_scene(data, out, settings, accelerator.device, run.seed)
        posed = SceneSettings(**data.model_dump(exclude=_APPLIED_ONCE), path=out)
        if (place := shared_place(posed)) and not is_usable(place):
            with writing_to(place):
                make_prepared(load_scene(posed), posed, place, None, on_all)
        print(f"{load_scene(place).describe()}\nTrain on it with data.path={out}")

    led_by_main_process(accelerator, prepare)
