"""What the toolkit adds to a step, to memory and to a resume, on a network so small that little else shows.

    python benchmarks/overhead.py

Lightning's row needs the `benchmarks` extra.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from timing import now
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import toolkit

BATCH_SIZE, LOG_EVERY, WARMUP_STEPS = 64, 50, 100
Tick = Callable[[int], None]


def make_parts(device: torch.device) -> tuple[nn.Module, torch.optim.Optimizer, TensorDataset]:
    network = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)).to(device)
    data = TensorDataset(torch.randn(6400, 2, device=device), torch.randint(3, (6400,), device=device))
    return network, torch.optim.AdamW(network.parameters(), 1e-4, fused=True), data


def shuffled(data: TensorDataset, steps: int) -> Iterator[tuple[Tensor, ...]]:
    """The quickest plain way, well ahead of a DataLoader."""
    epochs = (torch.randperm(len(data), device=data[0][0].device).split(BATCH_SIZE) for _ in range(steps))
    rows = (each for epoch in epochs for each in epoch)
    return (data[each] for _, each in zip(range(steps), rows, strict=False))


def bare_loop(steps: int, tick: Tick, folder: Path, accelerate: bool) -> None:
    accelerator = toolkit.make_accelerator(toolkit.RunSettings(threads=1))
    model, optimizer, data = make_parts(accelerator.device)
    if accelerate:
        model, optimizer = accelerator.prepare(model, optimizer)
    backward = accelerator.backward if accelerate else Tensor.backward
    with (folder / "log.txt").open("w") as log:
        for step, (points, labels) in enumerate(shuffled(data, steps)):
            tick(step)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(points), labels)
            backward(loss)
            optimizer.step()
            if step % LOG_EVERY == 0:
                print(step, loss.item(), file=log)


def toolkit_loop(steps: int, tick: Tick, folder: Path, stop_at_step: int | None = None) -> None:
    """With all that a recipe gets: seeds, keyed samples, the guard, averaged logs, TensorBoard and stop requests."""
    settings = toolkit.RunSettings(dir=folder, threads=1, log_every=LOG_EVERY, stop_at_step=stop_at_step)
    cfg = toolkit.RecipeConfig(steps=steps, batch_size=BATCH_SIZE, run=settings)
    accelerator = toolkit.make_accelerator(cfg.run)
    network, optimizer, data = make_parts(accelerator.device)
    model, optimizer = accelerator.prepare(network, optimizer)
    loader = toolkit.StepLoader(data, accelerator, cfg)
    with contextlib.redirect_stdout(io.StringIO()), toolkit.Run(cfg, accelerator, network) as run:
        for step in run.steps():
            tick(step)
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                points, labels = batch.data
                loss = F.cross_entropy(model(points), labels)
                accelerator.backward(loss * batch.share)
                run.log(loss=loss)
            toolkit.guarded_step(optimizer, accelerator)


def lightning_loop(steps: int, tick: Tick, folder: Path) -> None:
    import lightning

    device = toolkit.make_accelerator(toolkit.RunSettings(threads=1)).device
    network, optimizer, data = make_parts(device)

    class Module(lightning.LightningModule):
        def training_step(self, batch: tuple[Tensor, Tensor], step: int) -> Tensor:
            tick(step)
            loss = F.cross_entropy(self.network(batch[0]), batch[1])  # type: ignore[operator]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            return optimizer

    module = Module()
    module.network = network
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet: dict[str, Any] = dict.fromkeys(
        ("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator=device.type, devices=1, max_steps=steps, default_root_dir=folder, **quiet
        )
        trainer.fit(module, shuffled(data, steps))


def milliseconds_per_step(loop: Callable[[int, Tick, Path], None], steps: int, device: torch.device) -> float:
    times = []

    def tick(step: int) -> None:
        if step in (WARMUP_STEPS, WARMUP_STEPS + steps):
            times.append(now(device))

    with tempfile.TemporaryDirectory() as folder:
        loop(WARMUP_STEPS + steps + 1, tick, Path(folder))
    return 1000 * (times[1] - times[0]) / steps


def compare_steps(steps: int, rounds: int, device: torch.device) -> None:
    """The loops take turns, so that a machine's slow spells fall on all alike."""
    loops: dict[str, Callable[[int, Tick, Path], None]] = {
        "bare PyTorch": functools.partial(bare_loop, accelerate=False),
        "bare Accelerate": functools.partial(bare_loop, accelerate=True),
        "toolkit": toolkit_loop,
    }
    if importlib.util.find_spec("lightning"):
        loops["Lightning"] = lightning_loop
    rows = [{name: milliseconds_per_step(loop, steps, device) for name, loop in loops.items()} for _ in range(rounds)]
    for name in loops:
        low, middle, high = quantiles([row[name] - row["bare Accelerate"] for row in rows])
        over = f"{middle:+.3f} over bare Accelerate (quartiles {low:+.3f}, {high:+.3f})"
        print(f"{name:16}{median(row[name] for row in rows):.3f} ms a step, {over}")


def seconds_to_resume(folder: Path, steps: int, step: int) -> float:
    """From the call to the start of the second resumed step, so that the first batch counts."""
    times = [time.perf_counter()]
    toolkit_loop(steps, lambda _: times.append(time.perf_counter()), folder, stop_at_step=step + 2)
    return times[2] - times[0]


def long_run(steps: int) -> None:
    memory: dict[int, float] = {}

    def tick(step: int) -> None:
        if (step + 1) % (steps // 10) == 0:
            memory[step + 1] = psutil.Process().memory_info().rss / 1e6

    with tempfile.TemporaryDirectory() as folder:
        toolkit_loop(2 * steps, tick, Path(folder, "long"), stop_at_step=steps)
        print("resident MB at step", ", ".join(f"{step:,}: {megabytes:.1f}" for step, megabytes in memory.items()))
        toolkit_loop(2 * steps, lambda _: None, Path(folder, "short"), stop_at_step=100)
        starts = {"short": 100, "long": steps}
        rows = [[seconds_to_resume(Path(folder, n), 2 * steps, s + 2 * k) for n, s in starts.items()] for k in range(9)]
        for start, seconds in zip(starts.values(), zip(*rows, strict=True), strict=True):
            print(f"resuming at step {start:,} takes {1000 * median(seconds):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500, help="timed steps of each loop in a round")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--long", type=int, default=100_000, help="steps of the run that shows memory; 0 for none")
    arguments = parser.parse_args()
    with contextlib.redirect_stderr(io.StringIO()):  # no progress bars
        compare_steps(arguments.steps, arguments.rounds, toolkit.make_accelerator(toolkit.RunSettings()).device)
        if arguments.long:
            long_run(arguments.long)
