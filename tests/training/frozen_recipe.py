"""A small head on a frozen base of 2 MB. A stored run in tests/formats resumes it, so keep what it computes."""

import torch
from torch import nn

import toolkit

BASE_BYTES = 2 * 512 * 512 * 4


class Config(toolkit.RecipeConfig):
    steps: int = 6
    random_base: bool = False
    unfreeze_at: int | None = None
    edit_at: int | None = None
    export_frozen: bool = True


def build_model(cfg: Config):
    base = [nn.Linear(512, 512, bias=False).requires_grad_(False) for _ in range(2)]
    for period, layer in zip((7, 11), base, strict=True):
        if not cfg.random_base:  # a pattern, which an archive compresses
            layer.weight.copy_((torch.arange(512 * 512).view(512, 512) % period - period // 2) / 64)
    model = nn.Sequential(*base, nn.BatchNorm1d(512).requires_grad_(False), nn.Linear(512, 2), nn.Linear(2, 2))
    model.append(nn.Linear(2, 2))[5].weight = model[4].weight
    return model


def train(cfg: Config, during=lambda run, step: None):
    accelerator = toolkit.make_accelerator(cfg.run)
    network = build_model(cfg)
    ema = toolkit.EMA(network, 0.5)
    model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.01, fused=True))
    options = {"state": {"ema": ema}, "export": ema.model, "export_frozen": cfg.export_frozen, "minimize": "error"}
    with toolkit.Run(cfg, accelerator, network, **options) as run:
        for step in run.steps():
            if cfg.unfreeze_at is not None and step >= cfg.unfreeze_at:
                network.requires_grad_(True)
            if step == cfg.edit_at:
                network[0].weight.data[300, 300] += 1
            optimizer.zero_grad()
            loss = model(torch.randn(8, 512)).square().mean()
            accelerator.backward(loss)
            ema.update(toolkit.guarded_step(optimizer, accelerator))
            run.log(loss=loss)
            during(run, step)
    return ema.model


def call(*words, **options):
    common = ["run.dir=a", "run.trackers=[]", "run.threads=1", "run.log_every=1"]
    return train(toolkit.load_config(Config, [*common, *words]), **options).state_dict()


if __name__ == "__main__":
    toolkit.main(train)
