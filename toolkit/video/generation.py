"""From prompts, through both stages, to clips."""

from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.video.conditions import Conditions
from toolkit.video.data.caption_tables import read_lines
from toolkit.video.data.clips import numbered_noise
from toolkit.video.data.listing import Video
from toolkit.video.models.decoder import VideoDecoder
from toolkit.video.models.generator import VideoGenerator
from toolkit.video.settings import CodeSampling, FrameSampling


class Prompter:
    """Turns a prompt into the tokens of both stages. Their conditions are the same, or one of them has none."""

    def __init__(self, conditions: Conditions, decoder: VideoDecoder) -> None:
        own, theirs = conditions.spec, decoder.spec.condition
        if theirs.kind != "none" and not own.matches(theirs) and not (own.kind == "none" and decoder.spec.dropout):
            raise InputError(
                f"The decoder was trained on {theirs.kind}, and a prompt has to serve both stages. Give the generator "
                "the decoder's condition settings, and data with the same classes."
            )
        self.conditions, self._decoder = conditions, decoder

    def text_of(self, video: Video) -> str:
        return self.conditions.text_of(video)

    def read(self, prompt: str | None, file: Path | None, examples: Sequence[str]) -> list[str]:
        """The prompts that a command gives, checked; or else the run's `examples`."""
        if prompt is not None and file is not None:
            raise InputError("Both prompt and prompts are set. Keep one.")
        if self.conditions.spec.kind == "none" and (prompt or file):
            raise InputError("The generator was trained without a condition, so it takes no prompt. Set repeats alone.")
        if prompt is not None and not prompt.strip():
            raise InputError("prompt is blank. Write what the clip should show.")
        prompts = read_lines(file) if file else [prompt.strip()] if prompt else list(examples)
        if self.conditions.spec.kind == "captions":
            prompts = [" ".join(text.split()) for text in prompts]  # as in training
        if self.conditions.spec.kind == "classes":
            self.conditions.encode(sorted(set(prompts)), torch.device("cpu"))
        if note := self.conditions.too_long(prompts):
            print(f"note: {note}")
        return prompts

    def encode(self, texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """For the generator, and for the decoder."""
        tokens, null = self.conditions.encode(texts, device), self._decoder.null_tokens.expand(len(texts), -1, -1)
        if self._decoder.spec.condition.kind == "none":
            return tokens, torch.ones_like(null)
        return tokens, null if self.conditions.spec.kind == "none" else tokens


@torch.no_grad()
def draw_clips(
    generator: VideoGenerator,
    prompter: Prompter,
    texts: Sequence[str],
    numbers: Sequence[int],
    seed: int,
    sampling: tuple[CodeSampling, FrameSampling],
    accelerator: Accelerator,
) -> Tensor:
    """(B, F, C, h, w) latents for the codec. Each clip depends only on its text, its number and the seed."""
    noise = numbered_noise(seed, numbers, accelerator.device)
    for_generator, for_decoder = prompter.encode(texts, accelerator.device)
    with accelerator.autocast():
        codes = generator.sample(for_generator, noise, sampling[0])
        return generator.decoder.draw(codes, for_decoder, noise, sampling[1])
