"""Typed settings: the base classes, the keys that all recipes share, and readable validation errors."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_origin

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from toolkit.common.errors import InputError, did_you_mean
from toolkit.common.private_names import mark_as_base_init
from toolkit.training.upgrades import ADDED

T = TypeVar("T")

Adjustable = Annotated[T, "adjustable"]
"""Marks a setting, or a section, that leaves the method alone and so may change when a run resumes."""

PerCommand = Annotated[T, "adjustable", "per command"]
"""Marks a setting that a later command does not inherit from the run's saved settings."""

AbsolutePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.abspath(path.expanduser())))]  # noqa: PTH100
"""Saved settings must mean the same from another working directory. Links are kept, as they may move."""

Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(lambda v: (v, v) if isinstance(v, int | str) else v)]
"""[height, width], or one number for both."""

MAX_IMAGE_SIDE = 16_384


def _within_the_limit(size: tuple[int, int]) -> tuple[int, int]:
    if max(size) > MAX_IMAGE_SIDE:
        raise ValueError(f"a side is over the limit of {MAX_IMAGE_SIDE:,} pixels")
    return size


InputSize = Annotated[Size, AfterValidator(_within_the_limit)]
"""The size of a network's input."""

OneOrMore = Annotated[tuple[T, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else (v,))]
"""A list, or a single value in place of a list of one."""


@dataclass(frozen=True)
class ClearedBy:
    """Marks a setting that becomes null when a later file or override sets this `rival` in the same section."""

    rival: str


class Settings(BaseModel):
    """A section of settings. A field's docstring is its `--help`; bad values raise `InputError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("\n".join(_explain(error, type(self)).values())) from None

    mark_as_base_init(__init__)  # or the errors of nested sections would lose their full key

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name, field in cls.model_fields.items():
            if (get_origin(field.annotation) or field.annotation) in (dict, Mapping):
                raise TypeError(f"{cls.__name__}.{name} is a dict, whose keys cannot be checked. Make it a Settings.")

    @model_validator(mode="before")
    @classmethod
    def _keep_section_defaults(cls, values: Any) -> Any:
        """Setting one key of a section must not undo the defaults that the recipe gave its other keys."""
        if not isinstance(values, Mapping):
            return values
        completed = dict(values)
        for name, field in cls.model_fields.items():
            if not isinstance(field.default, Settings):
                continue
            given, own = values.get(name), field.default.model_dump(exclude_unset=True)
            if isinstance(given, Mapping):
                completed[name] = merge(own, given)
            elif own and isinstance(given, type(field.default)):
                completed[name] = type(given)(**merge(own, given.model_dump(exclude_unset=True)))
        return completed


class RunSettings(Settings):
    """The `run` section of every config: where and how a run trains, whatever its method."""

    dir: PerCommand[AbsolutePath | None] = None
    """The run folder; by default runs/RECIPE/TIME. A folder that holds a checkpoint is resumed."""
    resume: PerCommand[str | Path | None] = None
    """A run folder, a checkpoint folder or `latest`, to continue with its saved settings."""
    allow_changes: PerCommand[bool] = False
    """Resume even though settings of the method, or the data, differ from the saved ones."""
    init_from: Adjustable[AbsolutePath | None] = None
    """Start from the weights alone of a run folder, a checkpoint folder or a .safetensors file."""
    init_skip: Adjustable[tuple[str, ...]] = ()
    """Patterns of weight names that init_from leaves out, such as [head.*]."""
    init_strict: Adjustable[bool] = True
    """Refuse init_from if weights are missing, unexpected or of another shape."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights, the order of samples and all noise."""
    precision: Adjustable[Literal["no", "bf16", "fp16"] | None] = None
    """Mixed precision: no, bf16 or fp16; by default the launcher's --mixed_precision."""
    compile: Adjustable[bool | Literal["auto"]] = False
    """Compile the prepared models. auto does so on a GPU that passes a self-check, unless deterministic."""
    deterministic: Adjustable[bool | None] = None
    """Deterministic kernels in place of TF32 and cuDNN autotuning; by default on for CPU, off for GPU."""
    find_unused_parameters: Adjustable[bool | None] = None
    """Let DDP pass over parameters that get no gradient; by default on if deterministic on three or more processes."""
    threads: Adjustable[Annotated[int, Field(gt=0, le=1024)] | None] = None
    """CPU threads per process; by default the cores within any CPU quota, shared among its processes."""
    workers: Adjustable[Annotated[int, Field(ge=0, le=1024)]] = 0
    """DataLoader workers per training process."""
    prefetch_gb: Adjustable[Annotated[float, Field(gt=0, le=10_000)]] = 1
    """The most gigabytes that a process's workers load ahead, in shared memory. Less is used if /dev/shm is small."""
    timeout_minutes: Adjustable[Annotated[float, Field(gt=0, le=10**7)]] = 60
    """How long a process waits for the others within a step. Evaluations and exports have no limit."""
    skips_in_a_row: Adjustable[NonNegativeInt] = 0
    """How many steps in a row may skip an update whose gradient is not finite. One more ends the run."""
    trackers: Adjustable[tuple[str, ...]] = ("tensorboard",)
    """Accelerate trackers that receive the metrics. metrics.jsonl is always written."""
    log_every: Adjustable[PositiveInt] = 50
    """Steps between rows of metrics."""
    checkpoint_every: Adjustable[PositiveInt | None] = None
    """Steps between checkpoints. One is also written every 10 minutes, on a stop and at the end."""
    keep_last: Adjustable[PositiveInt] = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Adjustable[NonNegativeInt] = 0
    """How many further checkpoints are kept for having the best validation scores."""
    max_minutes: PerCommand[PositiveFloat | None] = None
    """Save and stop after this many minutes of training. Schedules are not shortened."""
    stop_at_step: PerCommand[PositiveInt | None] = None
    """Save and stop once this many steps are done. Schedules are not shortened."""


class RecipeConfig(Settings):
    """The base of a recipe's `Config`."""

    steps: PositiveInt = 1000
    """The run's length in optimizer updates. Schedules stretch with it."""
    batch_size: PositiveInt = 64
    """Samples per step, over all processes."""
    microbatch_size: Adjustable[PositiveInt | None] = None
    """The most samples in one forward pass on one process; a step accumulates as many passes as it needs."""
    out: PerCommand[AbsolutePath | None] = None
    """Where a verb other than train writes; by default into the run folder."""
    run: RunSettings = RunSettings()

    def __init__(self, /, **values: Any) -> None:
        """For a run that is older than a setting, that setting's default is what the run was trained with."""
        super().__init__(**values)
        given, unknown = flatten(values), _unknown_to_stored_run(self.run)
        if added := {key: ADDED[key] for key, _, _ in leaf_fields(type(self)) if key in unknown and key not in given}:
            super().__init__(**nest(given | added))

    mark_as_base_init(__init__)

    def in_run(self, *names: str) -> Path:
        """A path in the folder of the trained run that a verb works on."""
        if self.run.dir is None:
            raise InputError("This needs a trained run. Set run.dir to its folder.")
        return self.run.dir.joinpath(*names)


def _unknown_to_stored_run(run: RunSettings) -> set[str]:
    for folder in (Path(place).expanduser() for place in (run.dir, run.resume) if place):
        if files := [*sorted(folder.glob("checkpoints/step-*/config.yaml")), *folder.glob("manifest.json")]:
            with suppress(OSError, yaml.YAMLError, AttributeError):  # the resume reports damage
                return ADDED.keys() - flatten(yaml.safe_load(files[-1].with_name("config.yaml").read_bytes())).keys()
    return set()


class EpochConfig(RecipeConfig):
    """The base of a `Config` whose run may also be measured in epochs."""

    default_steps: ClassVar[int] = 1000
    steps: PositiveInt | None = None  # type: ignore[assignment]
    """The run's length in optimizer updates. Without it and epochs, enough for the built-in data."""
    epochs: PositiveFloat | None = None
    """Passes over the training data, in place of steps. Whichever of the two a later file or override sets counts."""

    @model_validator(mode="after")
    def _need_one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("Both steps and epochs are set. Keep one")
        return self

    def total_steps(self, samples: int) -> int:
        """The run's length for so many training samples: `steps`, or ⌈epochs · samples / batch_size⌉."""
        return math.ceil(self.epochs * samples / self.batch_size) if self.epochs else self.steps or self.default_steps


def leaf_fields(settings: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo, list[Any]]]:
    """Each dotted key with its field, and the marks on it or on a section that holds it."""
    for name, field in settings.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            for key, leaf, marks in leaf_fields(field.annotation, f"{prefix}{name}."):
                yield key, leaf, marks + field.metadata
        else:
            yield prefix + name, _documented(settings, name), field.metadata


def _documented(settings: type[Settings], name: str) -> FieldInfo:
    """A recipe that only gives a shared key another default keeps the shared description."""
    fields = [
        base.model_fields[name] for base in settings.__mro__ if issubclass(base, Settings) and name in base.model_fields
    ]
    description = next((field.description for field in fields if field.description), None)
    return FieldInfo(annotation=fields[0].annotation, default=fields[0].default, description=description)


def marked_keys(settings: type[Settings], mark: str) -> set[str]:
    return {key for key, _, marks in leaf_fields(settings) if mark in marks}


def cleared_keys(settings: type[Settings]) -> dict[str, str]:
    """For each key that clears another, that other key."""
    marked = ((key, mark) for key, _, marks in leaf_fields(settings) for mark in marks if isinstance(mark, ClearedBy))
    return {key[: key.rfind(".") + 1] + mark.rival: key for key, mark in marked}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Settings):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return nested


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = merge(base[name], value) if both_sections else value
    return merged


def explain_unknown_key(key: str, settings: type[Settings]) -> str:
    known = [name for name, _, _ in leaf_fields(settings)]
    if members := [name for name in known if name.startswith(f"{key}.")]:
        return f"{key} is a section, not a setting. Set one of its keys, such as {members[0]}."
    return f"Unknown setting {key}.{did_you_mean(key, known)} --help lists all settings."


def _explain(error: ValidationError, settings: type[Settings]) -> dict[str, str]:
    """One sentence per faulty key."""
    known = {key for key, _, _ in leaf_fields(settings)}
    sentences: dict[str, str] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        # Below a setting, the location goes on to name union members and list positions.
        prefixes = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        key = next((prefix for prefix in prefixes if prefix in known), ".".join(parts))
        reason = problem["msg"].removeprefix("Value error, ").removesuffix(".")
        if problem["type"] == "extra_forbidden":
            sentence = explain_unknown_key(key, settings)
        elif problem["type"] == "missing" and key == ".".join(parts):
            sentence = f"{key} has no default. Set it, as in {key}=VALUE."
        elif key in known and key in sentences and problem["type"] == "literal_error":  # a union's other member
            sentence = (
                f"{sentences.pop(key).removesuffix('.').partition(', unable to')[0]}, or {problem['ctx']['expected']}."
            )
        elif key in known:
            sentence = f"{key} cannot be {problem['input']!r}: {reason[0].lower()}{reason[1:]}."
        else:  # a rule that ties several settings together
            sentence = f"{key}: {reason}." if key else f"{reason}."
        sentences.setdefault(key, sentence)
    return sentences


def validate(settings: type[T], values: Mapping[str, Any], origins: Mapping[str, str]) -> T:
    """Build settings from dotted keys. An error names the file in `origins` that the key came from."""
    assert issubclass(settings, Settings)
    try:
        return settings.model_validate(nest(values))
    except ValidationError as error:
        sentences = _explain(error, settings).items()
        raise InputError("\n".join(origins.get(key, "") + text for key, text in sentences)) from None
