"""A recipe with a stream, ragged samples, weights, frozen weights and a validation, for the check's tests to break."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import toolkit
from toolkit import Run, StepLoader, Stream


class Config(toolkit.RecipeConfig):
    batch_size: int = 8
    streamed: bool = False


def sentence(number):
    return torch.arange(number, number + 2 + number**2 % 11) % 7


class Sentences:
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 500:
            self.next += 1
            yield sentence(self.next)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def pad(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-100)


def token_losses(model, tokens):
    logits = model(tokens[:, :-1].clamp(min=0))
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none")[tokens[:, 1:] >= 0]


def score(model, batch):
    return {"val_loss": token_losses(model, batch.data)}


def build_model(cfg: Config):
    table = torch.randn(7, 8, generator=torch.Generator().manual_seed(0))
    return nn.Sequential(nn.Embedding.from_pretrained(table), nn.Linear(8, 7))


def train(cfg: Config):
    accelerator = toolkit.make_accelerator(cfg.run)
    sentences, network = [sentence(number) for number in range(21)], build_model(cfg)
    model, optimizer = accelerator.prepare(network, torch.optim.Adam(network[1].parameters(), 0.01))
    if cfg.streamed:
        loader = StepLoader(Stream(Sentences()), accelerator, cfg, collate_fn=pad)
    else:
        loader = StepLoader(sentences, accelerator, cfg, collate_fn=pad, weights=np.arange(21))
    with Run(cfg, accelerator, network) as run:
        for step in run.steps():
            optimizer.zero_grad()
            for batch in loader.microbatches(loader.batch(step), model, count=lambda tokens: tokens[:, 1:] >= 0):
                loss = token_losses(model, batch.data).sum() / batch.count
                accelerator.backward(loss * batch.share)
            toolkit.guarded_step(optimizer, accelerator)
            if run.every(100):
                run.report(**toolkit.validate(model, sentences, score, accelerator, cfg, collate_fn=pad))


if __name__ == "__main__":
    toolkit.main(train)
