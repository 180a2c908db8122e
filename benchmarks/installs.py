"""python benchmarks/installs.py [key=value ...]

Installs the last commit, without extras, into two new environments outside the checkout: from a wheel and from a git
URL. In each, the ND-SDF demo must reach a mesh, with any settings given here. In the first, every recipe must also
take a few steps or say what to install, and a copy must run. It downloads PyTorch twice.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
FEW_STEPS = "steps=4", "run.stop_at_step=2"


def run(folder: Path, program: str, *words: object, allowed: tuple[int, ...] = (0,)) -> tuple[int, str]:
    """A program of the environment in `folder`, which is also the working folder."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [str(folder / "venv/bin" / program), *map(str, words)]
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if result.returncode not in allowed:
        sys.exit(f"{command} ended with status {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.returncode, result.stdout + result.stderr


def install(folder: Path, as_wheel: bool) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    source: object = f"git+{ROOT.as_uri()}"
    if as_wheel:
        run(folder, "pip", "wheel", "--no-deps", source)
        (source,) = folder.glob("*.whl")
    run(folder, "pip", "install", "--no-compile", source)


def demo(folder: Path, settings: list[str]) -> str:
    run(folder, "accelerate", "launch", "-m", "toolkit.recipes.ndsdf", *settings, "run.dir=demo")
    if "<iframe" not in (folder / "demo/report.html").read_text(encoding="utf-8"):
        sys.exit("The report shows no mesh.")
    fscore = json.loads((folder / "demo/summary.json").read_text())["metrics"]["fscore"]
    return f"mesh.ply of {(folder / 'demo/mesh.ply').stat().st_size / 1e6:.1f} MB, F-score {fscore:.3f}"


def try_without_extras(folder: Path) -> None:
    for recipe in sorted(path.stem for path in (ROOT / "recipes").glob("[!_]*.py")):
        status, output = run(folder, "python", "-m", f"toolkit.recipes.{recipe}", *FEW_STEPS, allowed=(0, 2))
        if status and "pip install" not in output:
            sys.exit(f"{recipe} neither ran nor said what to install:\n{output}")
        print(f"  {recipe:16}{output.strip() if status else 'runs'}", flush=True)
    run(folder, "toolkit", "copy", "ndsdf", "my_room.py")
    run(folder, "python", "my_room.py", "quick.yaml", *FEW_STEPS)
    print("  a copy runs with its preset")


if __name__ == "__main__":
    for kind in ("wheel", "git URL"):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            install(Path(scratch), kind == "wheel")
            print(
                f"From a {kind}: {demo(Path(scratch), sys.argv[1:])}, in {time.monotonic() - started:.0f} s", flush=True
            )
            if kind == "wheel":
                try_without_extras(Path(scratch))
