"""From the trials' snapshots to a verdict, with the likely cause of a failure."""

import math
import re
from typing import Literal, NamedTuple

from toolkit.commands.checking.differences import (
    Difference,
    Steps,
    differing,
    first_difference_beyond_rounding,
    first_exact_difference,
    list_some,
    norm_ratio,
    unequal_gradients,
)
from toolkit.commands.checking.trials import Outcome
from toolkit.training.run.loader_checks import PREPARED_LOADER

_QUERY_OR_KEY = r"[._](q|k|query|key)[._]"
_ABOUT_THE_MACHINE = r"second|minute|time|speed|memory|_ms$"
_AROUND_DDP = (
    "Likely cause: training went around the prepared model, so gradients were not all-reduced. Call what "
    "accelerator.prepare returned, through its forward, and use each trainable parameter in it."
)


class Verdict(NamedTuple):
    status: Literal["ok", "explained", "not checked", "FAILED"]
    detail: str = ""


def unfinished(*outcomes: Outcome) -> Verdict | None:
    for outcome in outcomes:
        if outcome.refused:
            return Verdict("not checked", f"The recipe refused the trial: {outcome.error}")
        if outcome.error:
            return Verdict("FAILED", f"The trial ended in step {max(outcome.steps, default=0) + 1}: {outcome.error}")
    return None


def judge_repeat(reference: Steps, again: Steps) -> Verdict:
    if not (difference := first_exact_difference(reference, again)):
        return Verdict("ok", "bit for bit")
    place = "the dataset, its weights or its collate_fn" if difference.what == "the samples" else "the step"
    return Verdict(
        "FAILED",
        f"{difference}{_suspects(reference, again, 1, 'Different from the start')} Likely cause: {place} uses a "
        "random generator with no seed, the clock, or the order of a set. Draw from batch.noise, or from the "
        "global generators, which are seeded.",
    )


def judge_resume(reference: Steps, resumed: Steps) -> Verdict:
    if not resumed:
        return Verdict("FAILED", "The resumed run took no step.")
    if any(snapshot.prepared_loader for snapshot in reference.values()):
        return Verdict("FAILED", PREPARED_LOADER)  # even if the stop fell on the end of an epoch
    if not (difference := first_exact_difference(reference, resumed)):
        return Verdict("ok", f"bit for bit, stopped after step {min(resumed) - 1}")
    suspects = _suspects(reference, resumed, min(resumed), "Not restored")
    if difference.what.startswith(("the learning rate", "the scheduler", "the optimizer's param_groups")):
        cause = "a scheduler that no checkpoint holds. Name it in Run(state=...), or compute the rate from the step."
    elif difference.what == "the samples" and reference[min(reference)].streams:
        cause = (
            "the stream's state_dict does not say where it is. Advance the state before each yield, and begin at it in "
            "__iter__. Random draws belong into Stream's transform, and come from the global generators."
        )
    elif difference.what == "the samples":
        cause = "the dataset or its collate_fn keeps a counter or a generator of its own. Use the global generators."
    else:
        cause = (
            "state that no checkpoint holds. Compute it from the step, or give it state_dict and load_state_dict "
            "and name it in Run(state=...). Pass every optimizer to accelerator.prepare, and use a StepLoader."
        )
    return Verdict("FAILED", f"{difference}{suspects} Likely cause: {cause}")


def judge_evaluation(reference: Steps, evaluated: Steps) -> Verdict:
    if not (steps := [step for step, snapshot in evaluated.items() if snapshot.evaluated]):
        return Verdict("not checked", "The loop asked run.every for no interval.")
    if not (difference := first_exact_difference(reference, evaluated)):
        return Verdict(
            "ok", f"bit for bit, with one after step{'s' * (len(steps) > 1)} {' and '.join(map(str, steps))}"
        )
    modes, usual = evaluated[difference.step].modes, reference[difference.step].modes
    if switched := [name or "the model" for name in modes if modes[name] != usual.get(name)]:
        cause = f"{switched[0]} was left in {'training' if all(modes.values()) else 'evaluation'} mode. Switch it back."
    elif "running_" in difference.what:
        cause = "the evaluation runs in training mode, and so moves BatchNorm's statistics. Call eval() for it."
    else:
        cause = (
            "the evaluation changes the model, or uses a generator that training uses too. If run.every schedules "
            "a part of training here, use step % interval for that."
        )
    return Verdict("FAILED", f"{difference} Likely cause: {cause}")


def judge_parameters(reference: Steps) -> Verdict:
    first, last = reference[min(reference)], reference[max(reference)]
    snapshots = reference.values()
    keys = {name: key for snapshot in snapshots for name, key in snapshot.trainable.items()}
    unchanged = {name for name, key in keys.items() if first.before.get(key) == last.after.get(key)}
    with_gradient = {name for snapshot in snapshots for name, gradient in snapshot.gradients.items() if gradient.any()}
    with_rate = {name for snapshot in snapshots for name, rate in snapshot.rates.items() if rate}
    idle = {name: key for name, key in keys.items() if name in unchanged or name not in with_gradient}
    one_key = any(snapshot.attended_to_one_key for snapshot in snapshots)
    needless = [name for name in idle if one_key and name in last.gradients and re.search(_QUERY_OR_KEY, name)]
    idle = {name: key for name, key in idle.items() if name not in needless}
    later = " If it starts to learn later, check with more steps."
    if names := [name for name in idle if name not in last.optimized and name in unchanged]:
        return Verdict(
            "FAILED",
            f"In no optimizer: {list_some(names)}. Build the optimizer from all parameters, after the model is "
            "complete, or freeze these with requires_grad_(False).",
        )
    if names := [name for name in idle if name in last.optimized and name not in with_gradient]:
        return Verdict(
            "FAILED",
            f"No gradient in any step: {list_some(names)}. Likely cause: it is unused, or a detach, no_grad or "
            f"zero weight lies between it and the loss.{later}",
        )
    if names := [name for name in idle if name in unchanged and name not in with_rate]:
        return Verdict("FAILED", f"A learning rate of 0 in every step: {list_some(names)}.{later}")
    if needless:
        return Verdict("explained", f"Attention to a single token has no use for {list_some(needless, 2)}.")
    if unchanged:
        return Verdict("explained", f"The updates are so far too small to show in {list_some(sorted(unchanged))}.")
    return Verdict("ok", f"all {len(keys)} tensors") if keys else Verdict("FAILED", "No parameter is trainable.")


def judge_base(reference: Steps) -> Verdict:
    """What belongs to an adapter has that adapter's name in its own."""
    first, last = reference[min(reference)], reference[max(reference)]
    changed = [name for name in differing(first.before, last.after) if name.startswith(("the weight", "the buffer"))]
    frozen = [name for name in changed if name not in last.trainable.values()]
    if names := [name for name in frozen if set(last.adapters).isdisjoint(name.split("."))]:
        return Verdict(
            "FAILED",
            f"Training changes {list_some(names, 1)}, which no adapter holds. Put the base's BatchNorm layers into "
            "eval mode, or list them in modules_to_save.",
        )
    return Verdict("ok", "bit for bit")


def judge_accumulation(difference: Difference, reference: Steps, once: Steps, twice: Steps, joined: Steps) -> Verdict:
    """One microbatch given twice must have the gradient that it has alone, however the method couples its samples.

    `twice` gives the copies in two passes, and `joined` in one.
    """
    if (ratio := norm_ratio(once, joined)) > _OFF_BY_A_FACTOR:
        return Verdict(
            "FAILED",
            f"The same samples twice in a microbatch give {ratio:.1f} times the gradient norm. Likely cause: the loss "
            "sums over the samples. Take their mean.",
        )
    if not (fault := first_difference_beyond_rounding(once, twice)):
        return Verdict("explained", f"They accumulate correctly, but {_coupling(reference)}")
    if _only_drew_otherwise(reference, once, twice):
        return Verdict("explained", f"{difference} {_OUTSIDE_DRAWS}")
    return Verdict(
        "FAILED",
        f"{fault} Likely cause: the loss is not a mean times batch.share, or zero_grad, the update or a change of "
        "state is inside the loop over microbatches.",
    )


UNEQUAL_COUNTS = Verdict(
    "FAILED",
    "The loss is a mean over tokens, boxes or class weights, and each microbatch divides by its own number. Pass "
    "count= to loader.microbatches, and divide the summed loss by batch.count.",
)


def _only_drew_otherwise(reference: Steps, a: Steps, b: Steps) -> bool:
    """Other draws give another gradient, but neither another rate nor twice or half the norm throughout."""
    drew = any(snapshot.drew_outside for snapshot in reference.values())
    same_rates = all(a[step].rates == b[step].rates for step in a.keys() & b.keys())
    return drew and same_rates and 1 / (_OFF_BY_A_FACTOR + 0.25) < norm_ratio(a, b) < _OFF_BY_A_FACTOR


_OFF_BY_A_FACTOR = 1.5  # the lower limit is wider, as a mean of two draws has a smaller norm than one
_OUTSIDE_DRAWS = (
    "The step draws from the global generators outside its microbatches, which depends on the layout. "
    "batch.noise does not."
)


def _coupling(reference: Steps) -> str:
    causes = []
    if norms := reference[max(reference)].batch_norms:
        causes.append(f"BatchNorm ({list_some(norms, 1)}) takes its statistics from each microbatch")
    if any(snapshot.drew_within or snapshot.drew_outside for snapshot in reference.values()):
        causes.append("dropout or other draws from the global generators depend on the split")
    if not causes and reference[max(reference)].own_collate_fn:
        return (
            "the result depends on which samples are collated together. So it must if collate_fn draws random numbers "
            "or the loss is contrastive. Otherwise, look for padding that is not masked, and give microbatches a count."
        )
    return (
        f"{', and '.join(causes)}."
        if causes
        else "the loss ties a microbatch's samples together. A Dice or contrastive loss must; a mean over valid "
        "elements should use masked_mean with the global coverage."
    )


def judge_ranks(two: Outcome) -> Verdict:
    first, second = two.ranks
    statistics = []
    for step in sorted(first.keys() & second.keys()):
        names = differing(first[step].after, second[step].after)
        statistics += [name for name in names if "running_mean" in name or "running_var" in name]
        if not (names := [name for name in names if name not in statistics]):
            continue
        if names[0].startswith(("state", "the buffer", "the scheduler")) or "param_groups" in names[0]:
            cause = "Likely cause: it is updated from one process's samples. Gather or reduce them first."
        elif unequal_gradients(first[step], second[step]):
            cause = _AROUND_DDP
        else:
            cause = "Likely cause: the processes start from other weights, or change them outside the optimizer."
        return Verdict("FAILED", f"{Difference(step, list_some(names, 1))} {cause}")
    if two.error:
        return Verdict("not checked", "The trial on two processes did not finish.")
    if statistics:
        advice = "The first process's are saved; average_norm_statistics makes them equal."
        return Verdict("explained", f"Each process has BatchNorm statistics of its own. {advice}")
    return Verdict("ok", "bit for bit")


def judge_processes(two: Outcome, reference: Steps, *alone: Steps) -> Verdict:
    """`alone` are trials on one process: first with the same microbatches, then whole, as SyncBatchNorm would be."""
    if (verdict := unfinished(two)) and verdict.status == "FAILED":
        if "Expected to have finished reduction" in (two.error or ""):
            step = max(two.steps, default=0)
            return Verdict("FAILED", f"A prepared parameter had no gradient in step {step}. {_AROUND_DDP}")
        return Verdict(
            "FAILED", f"{verdict.detail}. All processes must make the same collective calls, in evaluations too."
        )
    if verdict:
        return verdict
    differences = [first_difference_beyond_rounding(steps, two.steps) for steps in alone]
    if not all(differences):
        return Verdict("ok", "to rounding" if not differences[-1] else "to rounding, with the same microbatches")
    if any(unequal_gradients(two.ranks[0][step], two.ranks[1][step]) for step in two.steps):
        return Verdict("FAILED", f"{differences[0]} {_AROUND_DDP}")
    last = reference[max(reference)]
    if _only_drew_otherwise(reference, alone[0], two.steps):
        return Verdict("explained", f"{differences[0]} {_OUTSIDE_DRAWS}")
    if last.batch_norms and not last.passes:
        return Verdict("explained", f"BatchNorm ({list_some(last.batch_norms, 1)}) sees each process's samples alone.")
    return Verdict(
        "FAILED",
        f"{differences[0]} Likely cause: something is computed from one process's part of the batch, or from the "
        "number of processes, as a prepared scheduler's pace is. Reduce it over the processes, take samples from a "
        "StepLoader whose weights are the same on all, and name a scheduler in Run(state=...).",
    )


def judge_reports(evaluated: Outcome, two: Outcome) -> Verdict:
    """Both have evaluated the same weights."""
    both = [(each, two.steps[step]) for step, each in evaluated.steps.items() if step in two.steps]
    if not (both := [(one, other) for one, other in both if one.evaluated and other.evaluated and one.reported]):
        return Verdict("not checked", "No evaluation reported a result on both.")
    one, other = both[0]
    if one.changed_after_evaluation:
        return Verdict("not checked", "The step changes the weights after its evaluation.")
    for name, value in one.reported.items():
        found = other.reported.get(name, math.nan)
        close = math.isclose(found, value, rel_tol=1e-4, abs_tol=1e-6) or (math.isnan(found) and math.isnan(value))
        if close or re.search(_ABOUT_THE_MACHINE, name):
            continue
        fact = f"{name} is {found:.6g} on two processes and {value:.6g} on one."
        if one.drew_in_evaluation:
            return Verdict("explained", f"{fact} The evaluation draws from the global generators.")
        return Verdict(
            "FAILED",
            f"{fact} Likely cause: a process scores only its own part of the data, a sample is counted twice, or "
            "batches of unequal size are averaged. toolkit.validate counts each sample once.",
        )
    return Verdict("ok", "to rounding")


def judge_readers(repeat_each_other: bool) -> Verdict:
    if not repeat_each_other:
        return Verdict("ok", "on two processes with two workers each")
    return Verdict(
        "FAILED",
        "Two readers get the same samples. With splits_itself, the stream must choose its part by both "
        "accelerator.process_index and get_worker_info(). Without it, the loader does.",
    )


def _suspects(reference: Steps, other: Steps, step: int, heading: str) -> str:
    names = differing(reference[step].before, other[step].before) if step in other else []
    if step in other and not names:
        names = [name for name in reference[step].after if name in reference[step].before.keys() - other[step].before]
    return f" {heading}: {list_some(names)}." if names else ""
