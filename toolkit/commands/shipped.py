"""`toolkit list` and `toolkit copy`: the recipes and presets in the package."""

import ast
import importlib.util
import shlex
import shutil
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from toolkit.common.errors import InputError, did_you_mean
from toolkit.training.config.recipe_files import presets_beside


def shipped_recipes() -> dict[str, Path]:
    package = importlib.util.find_spec("toolkit.recipes")
    if package is None or package.origin is None:
        raise InputError("Plainloop is not installed, so its recipes are not in the package. Run: pip install -e .")
    return {path.stem: path for path in sorted(Path(package.origin).parent.glob("[!_]*.py"))}


def list_recipes() -> None:
    for name, path in shipped_recipes().items():
        # Parsed, as importing all would take seconds.
        about = (ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or "").partition("\n")[0]
        presets = ", ".join(preset.name for preset in presets_beside(path))
        lines = textwrap.wrap(about, 82) + (textwrap.wrap(f"Presets: {presets}", 82) if presets else [])
        print(f"{name:17}" + f"\n{'':17}".join(lines))
    print("\nRun one:   accelerate launch -m toolkit.recipes.NAME [PRESET.yaml] [key=value ...]")
    print("Copy one:  toolkit copy NAME my_recipe.py")


def copy_recipe(name: str, target: Path | None) -> None:
    """Write the recipe to `target`, and its presets into configs/ beside it: all of them, or nothing."""
    recipes = shipped_recipes()
    if (source := recipes.get(name.removesuffix(".py"))) is None:
        raise InputError(f"There is no recipe {name}.{did_you_mean(name, recipes)} `toolkit list` shows them.")
    target = (target or Path()).expanduser()
    target = target / source.name if target.is_dir() else target
    _check_name(target)
    in_a_checkout = target.absolute().parent.name == "recipes" and (target.absolute().parents[1] / "configs").is_dir()
    folder = (target.absolute().parents[1] if in_a_checkout else target.parent) / "configs" / target.stem
    presets = presets_beside(source)
    _copy_new({target: source} | {folder / preset.name: preset for preset in presets})
    print(f"Copied {source.stem} to {target}" + (f", and {len(presets)} presets to {folder}" if presets else ""))
    print(f"Next: accelerate launch {shlex.quote(str(target))}")


def _check_name(target: Path) -> None:
    if target.suffix != ".py":
        raise InputError(f"{target} is neither a .py file nor a folder that exists. Write {target}.py.")
    # Python looks beside a script first, so that torch.py would be imported in place of torch.
    found = importlib.util.find_spec(target.stem) if target.stem.isidentifier() and target.stem != "__main__" else None
    installed = found is not None and found.origin is not None and Path(found.origin) != target.absolute()
    if installed or target.stem in sys.stdlib_module_names:
        raise InputError(f"{target.name} would hide the module {target.stem}. Call it my_{target.name}, say.")


def _copy_new(sources: dict[Path, Path]) -> None:
    if taken := [path for path in sources if path.exists() or path.is_symlink()]:
        raise InputError(f"{taken[0]} exists, and is never overwritten. Choose another name for the copy.")
    written = []
    try:
        for path, source in sources.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with source.open("rb") as original, path.open("xb") as copy:
                written.append(path)
                shutil.copyfileobj(original, copy)
    except OSError as error:
        for done in written:
            with suppress(OSError):
                done.unlink()
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place for the copy.") from None
