"""The GPU tests and shortened benchmarks on built-in data, the most telling first. `make gpu` runs it.

python benchmarks/gpu.py [OUT]

OUT/TIME gets log.txt, with all output and figures, and summary.txt, with a line for each check. Both are written as
the checks go, and a check that fails or hangs does not stop the next. Plainloop need not be installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_CHECK = 600
Checks = dict[str, list[str]]  # Python's arguments, by name

_DEVICE = """import sys, torch
if not torch.cuda.is_available(): sys.exit("PyTorch finds no CUDA device")
print("PyTorch", torch.__version__, torch.cuda.get_device_properties(0))"""


def checks(out: Path) -> Checks:
    def speed(part: str, *words: str, compiled: bool = False) -> list[str]:
        shortened = ["--paper-minutes", "0.5", "--settings", "mesh.resolution=192", "preview_downscale=4"]
        folder = out / (f"{part}-compiled" if compiled else part)
        return ["benchmarks/speed.py", str(folder), "--only", part, *shortened, f"run.compile={compiled}", *words]

    marked = (path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8"))
    files = [str(path.relative_to(ROOT)) for path in marked]
    side_by_side = ["--numprocesses=auto", "--maxprocesses=6", "--dist=worksteal"]  # most of a test is host work
    photos_alone = "data.ignore=[prior_depth,prior_normal]"
    return {
        "tests": ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--durations=5", *side_by_side, *files],
        "speed of the kernels": speed("kernels"),
        "phases of a step": speed("phases"),
        "from photos to an asset, by phase": speed("run", photos_alone),
        "the same, compiled": speed("run", photos_alone, compiled=True),
        "race against the paper's configuration": speed("race"),
        "the toolkit's overhead": ["benchmarks/overhead.py", "--rounds", "5", "--long", "0"],
    }


def link_package(folder: Path) -> None:
    """Lay the checkout out as an installation does, where recipes/ and configs/ lie within the package."""
    (folder / "toolkit").mkdir()
    for path in (*(ROOT / "toolkit").iterdir(), ROOT / "recipes", ROOT / "configs"):
        (folder / "toolkit" / path.name).symlink_to(path)


def run_all(checks: Checks, out: Path, seconds: float = SECONDS_PER_CHECK) -> bool:
    """Whether all passed."""
    passed = True
    with tempfile.TemporaryDirectory() as library:
        link_package(Path(library))
        paths = os.pathsep.join(filter(None, [library, str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        for name, arguments in checks.items():
            _say(f"\n=== {name}\n".encode(), out)
            _append(out / "summary.txt", f"{name}: ".encode())  # a line without a verdict was cut off
            started = time.monotonic()
            status = _run(arguments, environment, out, seconds)
            took = time.monotonic() - started
            verdict = "passed" if not status else "TIMED OUT" if took >= seconds else f"FAILED with status {status}"
            _append(out / "summary.txt", f"{verdict}, {took:.0f} s\n".encode())
            passed &= not status
    print(f"\n{(out / 'summary.txt').read_text('utf-8')}The figures are in {out / 'log.txt'}")
    return passed


def _run(arguments: list[str], environment: dict[str, str], out: Path, seconds: float) -> int:
    command = [sys.executable, *arguments]
    with psutil.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        limit = threading.Timer(seconds, _kill_with_children, [process])
        limit.daemon = True
        limit.start()
        while output := process.stdout.read1():
            _say(output, out)
        status = process.wait()
        limit.cancel()
    return int(status)


def _kill_with_children(process: psutil.Process) -> None:
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _say(text: bytes, out: Path) -> None:
    _append(out / "log.txt", text)
    print(text.decode(errors="replace"), end="", flush=True)


def _append(path: Path, text: bytes) -> None:
    with path.open("ab") as file:
        file.write(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, nargs="?", default=ROOT / "runs/gpu", metavar="OUT")
    out = parser.parse_args().out.absolute() / time.strftime("%Y%m%d-%H%M%S")
    found = subprocess.run([sys.executable, "-c", _DEVICE], capture_output=True, text=True)
    if found.returncode:
        sys.exit(found.stderr.strip())
    out.mkdir(parents=True)
    _say(found.stdout.encode(), out)
    sys.exit(not run_all(checks(out), out))


if __name__ == "__main__":
    main()
