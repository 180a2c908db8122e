"""`toolkit check`: a few steps of a recipe, run in several ways that must agree."""

import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolkit.commands.checking import verdicts
from toolkit.commands.checking.differences import first_difference_beyond_rounding, only_weighs_otherwise
from toolkit.commands.checking.recorded_streams import readers_repeat_each_other
from toolkit.commands.checking.trials import Outcome, Trials
from toolkit.commands.checking.verdicts import Verdict, unfinished
from toolkit.common.errors import InputError

Rows = Iterator[tuple[str, Verdict]]
_RESUME, _EVALUATION = "A resumed run equals a straight one", "Evaluation leaves training alone"
_MICROBATCHES, _PROCESSES, _RANKS = "Microbatches equal the whole batch", "Two processes equal one", "Ranks stay equal"
_REPORTS, _READERS = "Two processes report what one does", "A stream's readers share it out"


def check_recipe(recipe: Path, words: Sequence[str]) -> bool:
    """Print a row for each check as it ends, and return whether none failed."""
    with tempfile.TemporaryDirectory(prefix="toolkit-check-") as folder:
        trials = Trials(recipe, words, Path(folder))
        print(f"Checking {trials.steps} steps of {recipe} on the {'GPU' if trials.gpus else 'CPU'}", flush=True)
        reference = trials.run("reference", lead=True)
        if reference.refused:
            raise InputError(reference.error)
        if reference.error:
            print(f"{reference.output}\nThe recipe itself failed: {reference.error}", file=sys.stderr)
            return False
        if len(reference.steps) < 2:
            raise InputError("The check needs two steps or more, in a loop `for step in run.steps()`. Raise steps.")
        statuses = []
        for title, (status, detail) in _all_checks(trials, reference):
            statuses.append(status)
            lines = textwrap.wrap(detail, 70, break_long_words=False, break_on_hyphens=False)
            print(f"{title:37}{status:13}" + f"\n{'':50}".join(lines), flush=True)
    counts = [f"{statuses.count(status)} {status.lower()}" for status in sorted(set(statuses)) if status != "ok"]
    print(", ".join([f"{statuses.count('ok')} ok", *counts]))
    return "FAILED" not in statuses


def _all_checks(trials: Trials, reference: Outcome) -> Rows:
    steps = reference.steps
    yield "Trainable parameters change", verdicts.judge_parameters(steps)
    if steps[min(steps)].adapters:
        yield "An adapter's base stays as it is", verdicts.judge_base(steps)

    stopped = trials.run("stopped", f"run.stop_at_step={len(steps) // 2}")
    repeat = unfinished(stopped) or verdicts.judge_repeat(steps, stopped.steps)
    if repeat.status == "not checked":
        repeat = Verdict("FAILED", f"The run could not be saved: {stopped.error}")
    yield "The same command gives the same run", repeat
    if repeat.status != "ok":
        for title in (_RESUME, _EVALUATION, _MICROBATCHES, _PROCESSES, _RANKS, _REPORTS):
            yield title, Verdict("not checked", "This needs a run that repeats.")
        return

    resumed = trials.run("resumed", f"run.dir={trials.folder_of('stopped')}")
    failure = resumed.error and Verdict("FAILED", f"The resume failed: {resumed.error}")
    yield _RESUME, failure or verdicts.judge_resume(steps, resumed.steps)

    evaluated = trials.run("evaluated", evaluate_after=(1, len(steps) - 1))
    yield _EVALUATION, unfinished(evaluated) or verdicts.judge_evaluation(steps, evaluated.steps)
    yield from _layout_checks(trials, reference, evaluated)
    if any(steps[min(steps)].streams):
        listed = trials.run("readers", "run.workers=2", processes=2, on_cpu=trials.gpus == 1, list_readers=True)
        repeats = readers_repeat_each_other(trials.notes_of("readers"))
        yield _READERS, unfinished(listed) or verdicts.judge_readers(repeats)


def _layout_checks(trials: Trials, reference: Outcome, evaluated: Outcome) -> Rows:
    steps, half = reference.steps, max(trials.cfg.batch_size // 2, 1)
    # A size that cuts the batch at the same places on one process and on two, and is below the user's own.
    largest = max(min(trials.cfg.microbatch_size or 2 * half, 2 * half) // 2, 1)
    size = next(size for size in range(largest, 0, -1) if half % size == 0)
    word, leader = f"microbatch_size={size}", Path("reference")

    split = trials.run("split", word, follow=leader)
    if verdict := unfinished(split):
        yield _MICROBATCHES, verdict
    elif max(snapshot.passes for snapshot in split.steps.values()) < 2:
        yield _MICROBATCHES, Verdict("not checked", "The loop does not split its batch with loader.microbatches.")
    elif difference := first_difference_beyond_rounding(steps, split.steps):
        once, twice = (trials.run(f"copies-{n}", word, follow=leader, first_rows=size, copies=n) for n in (1, 2))
        joined = trials.run("joined", f"microbatch_size={2 * size}", follow=leader, first_rows=size, copies=2)
        verdict = unfinished(once, twice, joined) or verdicts.judge_accumulation(
            difference, steps, once.steps, twice.steps, joined.steps
        )
        if verdict.status == "explained" and not steps[max(steps)].batch_norms and _counts_differ(trials, size):
            verdict = verdicts.UNEQUAL_COUNTS
        yield _MICROBATCHES, verdict
    else:
        yield _MICROBATCHES, Verdict("ok", "to rounding")

    alone = [split.steps, steps] if not split.error else [steps]
    words, on_cpu = [] if split.error else [word], trials.gpus == 1  # two processes cannot share a GPU
    if on_cpu:
        one = trials.run("split-on-cpu", *words, follow=leader, on_cpu=True)
        if one.error:
            for title in (_PROCESSES, _RANKS, _REPORTS):
                yield title, Verdict("not checked", f"With one GPU this needs the CPU, where it failed: {one.error}")
            return
        alone = [one.steps]
    two = trials.run("two", *words, processes=2, on_cpu=on_cpu, follow=leader, evaluate_after=(len(steps) - 1,))
    yield _PROCESSES, verdicts.judge_processes(two, steps, *alone)
    yield _RANKS, verdicts.judge_ranks(two)
    yield _REPORTS, verdicts.judge_reports(evaluated, two)


def _counts_differ(trials: Trials, size: int) -> bool:
    def run(name: str, rows: int, per_pass: int) -> Outcome:
        word = f"microbatch_size={per_pass}"
        return trials.run(name, word, follow=Path("reference"), first_rows=rows, without_dropout=True)

    joined, halves = run("pair-joined", 2 * size, 2 * size), run("pair-apart", 2 * size, size)
    if not first_difference_beyond_rounding(joined.steps, halves.steps):
        return False
    return only_weighs_otherwise(joined.steps, halves.steps, run("first-of-pair", size, size).steps)
