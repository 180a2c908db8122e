"""The three video stages from launch to scores, on the Weizmann actions or, without DATA, on the built-in discs.

python benchmarks/video.py OUT [DATA]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from timing import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", type=Path, nargs="?")
    arguments = parser.parse_args()
    out, results = arguments.out, {}
    if out.exists():
        sys.exit("Name a new folder: a resumed run would not be timed in full")
    stages = {
        "frame_vae": [],
        "video_decoder": [f"vae={out}/frame_vae"],
        "video_generator": [f"decoder={out}/video_decoder"],
    }
    for name, words in stages.items():
        command = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--num_processes=1",
            str(ROOT / f"recipes/{name}.py"),
        ]
        data = [str(ROOT / f"configs/{name}/weizmann.yaml"), f"data.path={arguments.data}"] if arguments.data else []
        started = time.monotonic()
        subprocess.run([*command, *data, *words, f"run.dir={out / name}", f"data.cache_dir={out}/cache"], check=True)
        metrics = json.loads((out / name / "summary.json").read_text())["metrics"]
        results[name] = {key: value for key, value in metrics.items() if key.startswith(("val_", "position_"))}
        results[name]["minutes"] = (time.monotonic() - started) / 60
        if name != "frame_vae":
            subprocess.run([*command, "evaluate", f"run.dir={out / name}"], check=True)
            results[name] |= json.loads((out / name / "scores.json").read_text())
    (out / "results.json").write_text(json.dumps(results) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
