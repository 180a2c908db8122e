"""The speed of ND-SDF on this machine's GPU, or else on its CPU.

python benchmarks/speed.py OUT [--scene SCENE --truth TRUTH] [--only PART ...]

kernels  the hash grid's kernels beside plain PyTorch
phases   a step's time by phase beside its floor, and with ten times the frames
run      the time of a whole run and its export by phase, with draft.yaml on a CPU
race     F-score against time for the fast preset and for the paper's configuration, drawn into OUT/race.png

The scene is the built-in room unless one is given; TRUTH is as for reconstruction.py. OUT is a new folder.
"""

import argparse
from pathlib import Path

from grid_kernels import compare_kernels
from race import race
from run_phases import show_run_phases
from step_phases import show_phases
from timing import ROOT

import toolkit

PARTS = ["kernels", "phases", "run", "race"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scene", type=Path)
    parser.add_argument("--truth", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    parser.add_argument("--paper-minutes", type=float, help="by default ten times the fast preset's")
    parser.add_argument("--settings", nargs="+", default=[], metavar="key=value", help="for the fast preset")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")
    if "race" in arguments.only and arguments.scene and not (arguments.truth and arguments.truth.is_dir()):
        parser.error("the race on a --scene needs its --truth folder")

    device = toolkit.make_accelerator(toolkit.RunSettings()).device
    fast = [str(ROOT / f"configs/ndsdf/{'gpu' if device.type == 'cuda' else 'quick'}.yaml"), *arguments.settings]
    if "kernels" in arguments.only:
        compare_kernels(device)
    data = f"data.path={arguments.scene or 'null'}"
    step_floor = show_phases([*fast, data], arguments.out, device) if "phases" in arguments.only else None
    if "run" in arguments.only:
        whole = fast if device.type == "cuda" else [str(ROOT / "configs/ndsdf/draft.yaml"), *arguments.settings]
        show_run_phases([*whole, data], arguments.out, device, step_floor)
    if "race" in arguments.only:
        race(fast, arguments.scene, arguments.truth, arguments.out, arguments.paper_minutes, device)


if __name__ == "__main__":
    main()
