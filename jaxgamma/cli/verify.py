"""`jaxgamma verify`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console

from jaxgamma.cli.models import find_model, terminal_states
from jaxgamma.cli.options import PopulationOption, VerifyOptions
from jaxgamma.cli.output import console_for, print_table, print_text, write_json
from jaxgamma.cli.progress import Checkpointer, has_checkpoint
from jaxgamma.cli.report import (
    print_counts,
    print_details,
    print_refutations,
    print_verdict,
    write_table,
)
from jaxgamma.errors import InputError
from jaxgamma.io.archive import write_archive
from jaxgamma.io.atomic import replacing
from jaxgamma.io.files import Reading
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.labels import notice_of_terminal_states
from jaxgamma.model.mdp import MDP
from jaxgamma.model.stacking import expanded
from jaxgamma.runtime.random_numbers import repeatable
from jaxgamma.text import printable
from jaxgamma.verification.claims.case import prospect_of
from jaxgamma.verification.claims.check import Verdict, judge
from jaxgamma.verification.claims.exact import MAX_STATES, RESIDUALS, ExactVerdict, recheck_exactly
from jaxgamma.verification.claims.paper import paper_claims
from jaxgamma.verification.run.plan import BUILT_IN, Job, by_name, plan
from jaxgamma.verification.run.processes import ProcessGroup
from jaxgamma.verification.run.report import Report
from jaxgamma.verification.run.runner import run

Found = dict[str, tuple[MDP, dict[str, np.ndarray]]]


def run_verify(options: VerifyOptions, processes: ProcessGroup) -> int:
    """Run, print, and return the exit status. Only the first process prints and writes."""
    found, jobs = processes.together(lambda: _prepare(options))
    if _is_bare(options):  # A checkpoint of the bare command may be of all three sizes.
        every_size = choose_jobs(options, {}, every_size=True)
        jobs = every_size if processes.gather(has_checkpoint(options, every_size))[0] else jobs
    checkpointer = Checkpointer(options, jobs, processes)
    with checkpointer.watching() as progress:
        report = run(
            options.claims or None,
            jobs,
            options.seed,
            records=checkpointer.records,
            shortlist=options.exact,
            processes=processes,
            resume=checkpointer.resume,
            progress=progress,
        )
    is_first = processes.rank == 0
    status = processes.together(lambda: _conclude(options, report, found) if is_first else 0)
    checkpointer.finish()
    return processes.gather(status)[0]


def _prepare(options: VerifyOptions) -> tuple[Found, list[Job]]:
    """All that can be refused is refused here."""
    claims = by_name(options.claims or None)
    found = {name: find_model(name, Reading(options.discount)) for name in options.models or ()}
    jobs = choose_jobs(options, {name: model for name, (model, _) in found.items()})
    plan(claims, jobs)
    if options.exact is not None:
        require_feasible(claims, jobs)
    return found, jobs


def _conclude(options: VerifyOptions, report: Report, found: Found) -> int:
    console, content = console_for(options.json), report.to_dict()
    exact = {} if options.exact is None else _recheck_in_fractions(console, report)
    failures = report.failures + [
        f"instance {index} is a true counterexample to {name}"
        for name, outcomes in exact.items()
        if not content["claims"][name]["expected_to_fail"]
        for index in outcomes["counterexample"][:1]
    ]
    notes = []
    for name, (model, extras) in found.items():
        if not model.batch_shape and (ends := terminal_states(model)):
            notes.append(f"{name}: {notice_of_terminal_states(ends)}")
        if result := recheck(model, extras):
            claim, verdict, ratio = result
            notes.append(
                f"{name} was saved as a violation of {claim}. Here the verdict is "
                f"{verdict.name.lower()}, and error over tolerance is {ratio:.2g}."
            )
            if verdict == Verdict.VIOLATED:
                failures.append(f"{name} violates {claim}")
    saved = save_violations(report, options.violations)
    extra = {"ok": not failures, "violations": {name: str(path) for name, path in saved.items()}}
    write_json(options.json, content | extra | {"exact": exact})
    if options.table:
        write_table(options.table, content)
    if options.plot:
        _draw(report, options.plot)

    print_verdict(console, content, failures)
    print_counts(console, content)
    if exact:
        _print_exact(console, report, exact)
    print_refutations(console, report)
    if options.details:
        print_details(console, content)
    for note in notes:
        print_text(console, note)
    for path in saved.values():
        console.print(printable(f"To reproduce: jaxgamma verify {path}"))
    return 1 if failures else 0


def _draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    from jaxgamma.plot import verification_error

    figure = Figure((7, 4.5), dpi=130, layout="constrained")
    verification_error(report, figure.add_subplot())
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


# Small enough to be degenerate often, typical, and large enough to go through LAPACK.
_SWEEP = (Job(19_800, 3, 2), Job(100_000, 8, 4), Job(200, 26, 7))
_BARE = Job(40_000, 3, 2)  # Each further size would add seconds of compiling to a first run.
_HARD_SHARE = 8  # Unless a number is asked for, there is one hard model to so many default ones.
_PER_MODEL = 10_000
_SHORT_RUN = 4_000_000  # Less work than this ends sooner on a program that is not optimised.


def _is_bare(options: VerifyOptions) -> bool:
    sizes = options.instances, options.states, options.actions
    return not (options.population or options.models or any(sizes))


def choose_jobs(
    options: VerifyOptions, models: dict[str, MDP], every_size: bool = False
) -> list[Job]:
    instances = options.instances
    if models:
        jobs = [_model_job(name, model) for name, model in models.items()]
        if instances is not None and instances < len(jobs):
            raise InputError(f"--instances {instances} is fewer than the {len(jobs)} models named.")
    elif options.states or options.actions:
        size = options.states or 8, options.actions or 4
        jobs = [Job(max(100, min(200_000, 10**8 // _work(*size))), *size)]
    else:
        jobs = [_BARE] if _is_bare(options) and not every_size else list(_SWEEP)
    population = PopulationOption.BOTH if _is_bare(options) else options.population
    hard = [job._replace(models="hard") for job in jobs]
    if population == PopulationOption.HARD:
        jobs = hard
    elif population == PopulationOption.BOTH:
        share = _HARD_SHARE if instances is None else 1
        jobs += [job._replace(instances=job.instances // share) for job in hard]
    jobs = _share_out(jobs, instances)

    def is_short(job: Job) -> bool:
        """Both populations of one size run on one program, which the first job of it chooses."""
        first = job if models else next(x for x in jobs if x.n_states == job.n_states)
        return first.instances * _work(job.n_states, job.n_actions) < _SHORT_RUN

    return [job._replace(is_short=is_short(job)) for job in jobs]


def _work(n_states: int, n_actions: int) -> int:
    return n_states**2 * max(n_states, n_actions)


def _model_job(name: str, model: MDP) -> Job:
    """Each instance is the model, or one of its batch, with a policy and a γ of its own."""
    require_rows(model, f"Verifying {name}")
    count, rank = math.prod(model.batch_shape), len(model.batch_shape)
    if count == 0:
        raise InputError(f"{name} holds an empty batch.")
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[rank:]), expanded(model))
    instances = max(count, min(_PER_MODEL, 10**10 // _work(model.n_states, model.n_actions)), 8)
    return Job(instances, model.n_states, model.n_actions, label=name, given=flat)


def _share_out(jobs: list[Job], instances: int | None) -> list[Job]:
    """Scale the jobs to that total, with at least one instance each while they last."""
    if instances is None:
        return jobs
    jobs = jobs[:instances]
    planned, spare = sum(job.instances for job in jobs), instances - len(jobs)
    counts = [1 + spare * job.instances // planned for job in jobs]
    counts[0] += instances - sum(counts)
    return [job._replace(instances=count) for job, count in zip(jobs, counts, strict=True)]


def require_feasible(claims: Iterable[str], jobs: list[Job]) -> None:
    if not RESIDUALS.keys() & claims:
        raise InputError(f"--exact is for {', '.join(RESIDUALS)}, and none of them was chosen.")
    if (largest := max(job.n_states for job in jobs)) > MAX_STATES:
        raise InputError(f"--exact takes at most {MAX_STATES} states, not {largest}.")


def _recheck_in_fractions(console: Console, report: Report) -> dict[str, dict[str, Any]]:
    """Each claim's shortlisted instances, by their exact verdict."""
    names = [name for name in report._statements if name in RESIDUALS]
    found: dict[str, dict[str, Any]] = {name: {x.value: [] for x in ExactVerdict} for name in names}
    with console.status("rechecking in fractions"):
        for name, instance, outcome in recheck_exactly(report):
            found[name][outcome].append(instance)
    return found


def _print_exact(console: Console, report: Report, found: dict[str, dict[str, Any]]) -> None:
    header = "in fractions", *(outcome.replace("_", " ") for outcome in ExactVerdict)
    rows = [(name, *(f"{len(x):,}" for x in lists.values())) for name, lists in found.items()]
    console.print()
    print_table(console, [header, *rows])
    for name, lists in found.items():
        if report[name].violated and any(lists.values()) and not lists[ExactVerdict.COUNTEREXAMPLE]:
            console.print(f"No violation of {name} is exact: the fault is in floating point.")


def save_violations(report: Report, folder: Path) -> dict[str, Path]:
    """Save each claim's worst violation: the model, its key, and the policy and γ drawn from it."""
    saved = {}
    for name, tally in report.items():
        unexpected = tally.violated and not report._statements[name].expected_to_fail
        if unexpected and tally.worst_index is not None:
            model, key = report.instance(tally.worst_index, name)
            policy, gamma, _ = prospect_of(model, key)
            # The other claims change the model before they draw.
            drawn = {"policy": policy, "gamma": gamma} if name in paper_claims else {}
            size = f"{model.n_states}x{model.n_actions}"
            saved[name] = folder / f"{name}-{size}-seed{report.seed}-{tally.worst_index}.npz"
            folder.mkdir(parents=True, exist_ok=True)
            key_data = jax.random.key_data(key)
            write_archive(saved[name], model, claim=name, key=key_data, **drawn)
    return saved


def recheck(model: MDP, extras: dict[str, np.ndarray]) -> tuple[str, Verdict, float] | None:
    """A saved violation's claim, verdict and error over tolerance here. None for a plain model."""
    name = str(extras.get("claim"))
    if name not in BUILT_IN or "key" not in extras:
        return None
    verdict, ratio = judge(name, BUILT_IN[name](model, repeatable(extras["key"])))
    return name, Verdict(int(verdict)), float(ratio)
