"""A small recipe that loads through workers, evaluates in shares, and meets the `hazard` that it is told to."""

import math
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import toolkit
from toolkit import PerCommand


class Config(toolkit.RecipeConfig):
    steps: int = 30
    batch_size: int = 12
    hazard: PerCommand[str] = ""
    hazard_step: PerCommand[int] = 7
    pause_seconds: PerCommand[float] = 0
    run: toolkit.RunSettings = toolkit.RunSettings(trackers=(), log_every=2, threads=1)


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.sin(index * torch.arange(1.0, 5)) + 0.1 * torch.randn(4)


def endless(item):
    Path(f"busy-{os.getpid()}").touch()
    time.sleep(600)


def train(cfg: Config):
    accelerator = toolkit.make_accelerator(cfg.run)
    rank, last_rank = accelerator.process_index, accelerator.is_last_process
    # Wide enough for two of DDP's buckets, whose regrouping is what makes three ranks drift.
    network = nn.Sequential(nn.Linear(4, 520), nn.Tanh(), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 4))
    ema = toolkit.EMA(network, 0.5)
    model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.01, 0.9, fused=True))
    loader = toolkit.StepLoader(Points(), accelerator, cfg)
    with toolkit.Run(cfg, accelerator, network, state={"ema": ema}, export=ema.model) as run:
        if cfg.hazard == "endless_start":
            toolkit.share_work(accelerator, endless, range(1))
        for step in run.steps():
            hazard = cfg.hazard if step + 1 == cfg.hazard_step else ""
            toolkit.scale_lr(optimizer, toolkit.warmup_cosine(step, cfg.steps, 3))
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model):
                with (run.folder / f"samples-{rank}.txt").open("a") as file:
                    file.writelines(f"{step} {row}\n" for row in batch.data.tolist())
                if hazard in ("error", "error_unseen") and last_rank:
                    raise torch.OutOfMemoryError("no room for the 7th step")
                if hazard == "error_unseen":  # as in an exchange among GPUs, which never learns that a peer has gone
                    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
                    time.sleep(600)
                loss = ((network if cfg.hazard == "around" else model)(batch.data) - batch.data).square().mean()
                if cfg.hazard == "penalty":
                    points = batch.data.clone().requires_grad_()
                    (slopes,) = torch.autograd.grad(network(points).sum(), points, create_graph=True)
                    loss = loss + (slopes.norm(dim=1) - 1).square().mean()
                if hazard == "nan_gradient" and last_rank:
                    loss = loss + (0 * network[2].bias).sqrt().sum()
                accelerator.backward(loss * batch.share)
                run.log(loss=loss, extra=math.inf if hazard == "inf_loss" and last_rank else 0)
            ema.update(toolkit.guarded_step(optimizer, accelerator))
            run.log(lr=optimizer.param_groups[0]["lr"])
            time.sleep(600 if hazard == "hang" and last_rank else cfg.pause_seconds)

            if hazard.startswith("file_limit"):
                signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                sys.dont_write_bytecode = True  # the limit would cut a first import's .pyc short
                resource.setrlimit(resource.RLIMIT_FSIZE, (int(hazard.partition(":")[2]),) * 2)
            if hazard in ("endless_shares", "endless_main", "slow_main") and run.every(1):
                with run.interruptible():
                    if hazard == "endless_shares":  # the first process has none, and waits for the others
                        toolkit.share_work(accelerator, lambda item: item and endless(item), range(2))
                    elif accelerator.is_main_process:
                        endless(0) if hazard == "endless_main" else time.sleep(8)
                with run.interruptible():
                    if hazard != "slow_main":
                        toolkit.share_work(accelerator, endless, range(2))
        if cfg.hazard == "endless_export":
            toolkit.share_work(accelerator, lambda item: item and endless(item), range(2))
        counted = toolkit.share_work(accelerator, lambda item: (item, rank), range(5))
        run.say(f"counted {counted}")


if __name__ == "__main__":
    toolkit.main(train)
