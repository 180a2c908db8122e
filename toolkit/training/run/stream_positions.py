"""Where each process's streams stand, as one entry of a checkpoint's named state."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.sharing import gather_parts
from toolkit.training.checkpoints.checkpointer import STREAM_POSITIONS
from toolkit.training.checkpoints.state_files import Stateful
from toolkit.training.settings import RecipeConfig
from toolkit.training.step.links import StepLinks
from toolkit.training.step.loading.streamed import StreamFeed


class StreamPositions:
    def __init__(self, accelerator: Accelerator, cfg: RecipeConfig) -> None:
        self._accelerator, self._cfg, self._links = accelerator, cfg, StepLinks.of(accelerator)
        self._streams = self._links.settled_streams()
        self._resumed_at: list[tuple[StreamFeed, dict[str, Any]]] = []
        # `Run` tries out whether it can save the state, and a stream's own values are what might fail.
        self._state: dict[str, Any] = {"streams": [stream.own_state() for stream in self._streams]}

    def added_to(self, state: Mapping[str, Stateful]) -> Mapping[str, Stateful]:
        return {**state, STREAM_POSITIONS: self} if self._streams else state

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def gather(self) -> None:
        """Call it on all processes before a save."""
        if self._streams:
            self._links.settled_streams()
            self._state = {
                "layouts": [stream.layout for stream in self._streams],
                "microbatch_size": self._cfg.microbatch_size,
                "ranks": gather_parts(self._accelerator, [[stream.position() for stream in self._streams]]),
            }

    def undo_peeks(self) -> None:
        """Call it as the loop starts. A look at `loader.batch(0)` before it must not use up a resumed run's samples."""
        self._links.settled_streams()
        for stream, position in self._resumed_at:
            stream.move_to(position)
        self._resumed_at = []

    def resume(self) -> list[str]:
        """Move the streams to the loaded positions. Returns remarks for the log."""
        if not self._streams:
            return []
        self._links.settled_streams()
        saved, remarks = self._state, []
        if len(saved["layouts"]) != len(self._streams):
            raise InputError(
                f"The run read {len(saved['layouts'])} streams, and this recipe has {len(self._streams)}. "
                "Use run.init_from to take the weights alone."
            )
        for number, (stream, before) in enumerate(zip(self._streams, saved["layouts"], strict=True)):
            changes = [f"{name}: {before[name]} -> {now}" for name, now in stream.layout.items() if before[name] != now]
            if not changes:
                stream.move_to(saved["ranks"][self._accelerator.process_index][number])
            elif self._cfg.run.allow_changes:
                stream.restart(saved["ranks"][0][number]["step"])
                remarks.append(f"The stream starts a new epoch, so its samples differ ({', '.join(changes)}).")
            else:
                raise InputError(
                    "A stream can go on where it stopped only if it is read as it was:\n  "
                    + "\n  ".join(changes)
                    + "\n"
                    "Use the earlier values, or set run.allow_changes=true to go on with a new epoch of the stream."
                )
        self._resumed_at = [(stream, stream.position()) for stream in self._streams]
        if not remarks and self._cfg.run.workers > 1 and saved["microbatch_size"] != self._cfg.microbatch_size:
            remarks.append(
                "The stream goes on where it stopped, but this microbatch_size has its samples fall into other steps."
            )
        return remarks
