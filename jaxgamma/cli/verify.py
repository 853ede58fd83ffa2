"""`jaxgamma verify`."""

import math
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from jaxgamma.cli.models import find_model
from jaxgamma.cli.output import console_for, print_table, printable, write_json
from jaxgamma.model.dynamics import require_rows
from jaxgamma.model.mdp import MDP
from jaxgamma.verification.check import Verdict
from jaxgamma.verification.report import Report, describe_devices
from jaxgamma.verification.runner import Job, run
from jaxgamma.verification.violations import recheck, save_violations

# Small enough to be degenerate often, typical, and large enough to go through LAPACK.
_SWEEP = (Job(19_800, 3, 2), Job(100_000, 8, 4), Job(200, 26, 3))
_PER_MODEL = 10_000
_BRIEF = 4_000_000  # Less work than this ends sooner on a program that was compiled in haste.
_FEATURES = {
    "discount_above_one": "with a discount above 1",
    "inadmissible": "inadmissible",
    "stochastic_policy": "under a stochastic policy",
}


def run_verify(
    names: list[str],
    discount: float | None,
    instances: int | None,
    states: int | None,
    actions: int | None,
    seed: int,
    json: str | None,
    folder: Path,
) -> int:
    """Run, print, and return the exit status."""
    found = {name: find_model(name, discount) for name in names}
    if found:
        jobs = [_model_job(name, model) for name, (model, _) in found.items()]
        if instances is not None and instances < len(jobs):
            raise ValueError(f"--instances {instances} is fewer than the {len(jobs)} models named.")
    elif states or actions:
        states, actions = states or 8, actions or 4
        jobs = [Job(max(100, min(200_000, 10**8 // _work(states, actions))), states, actions)]
    else:
        jobs = list(_SWEEP)
    jobs = [
        job._replace(brief=job.instances * _work(job.n_states, job.n_actions) < _BRIEF)
        for job in _share_out(jobs, instances)
    ]
    report = _run_with_progress(jobs, seed)

    console = console_for(json)
    _print_report(console, report)
    failures = report.failures
    for name, (model, extras) in found.items():
        if result := recheck(model, extras):
            claim, verdict, ratio = result
            console.print(
                printable(f"{name}: saved {claim}: {verdict.name.lower()} here ({ratio:.2g}).")
            )
            if verdict == Verdict.VIOLATED:
                failures.append(f"{name} violates {claim}")
    for failure in failures:
        console.print(printable(f"FAILED: {failure}."), style="bold red")
    if not failures:
        console.print("OK: no violation.", style="bold green")
    saved = save_violations(report, folder)
    for path in saved.values():
        console.print(printable(f"To reproduce: jaxgamma verify {path}"))
    extra = {"ok": not failures, "violations": {name: str(path) for name, path in saved.items()}}
    write_json(json, report.to_dict() | extra)
    return 1 if failures else 0


def _work(n_states: int, n_actions: int) -> int:
    return n_states**2 * max(n_states, n_actions)


def _model_job(name: str, model: MDP) -> Job:
    """Each instance is the model, or one of its batch, with a policy and a γ of its own."""
    require_rows(model, f"Verifying {name}")
    count, rank = math.prod(model.batch_shape), len(model.batch_shape)
    if count == 0:
        raise ValueError(f"{name} holds an empty batch.")
    flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[rank:]), model)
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


def _run_with_progress(jobs: list[Job], seed: int) -> Report:
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=sum(job.instances for job in jobs))
        return run(
            None,
            jobs,
            seed,
            lambda doing, done: bar.update(task, description=printable(doing), completed=done),
        )


def _print_report(console: Console, report: Report) -> None:
    print_table(console, report.rows())
    content = report.to_dict()
    sizes = "; ".join(f"{part['instances']:,} of {part['label']}" for part in content["models"])
    shares = ", ".join(f"{share:.0%} {_FEATURES[name]}" for name, share in report.coverage.items())
    caught = report.wrong_variants
    for line in (
        "",
        f"Instances: {sizes}. Seed {report.seed}.",
        f"Covered: {shares}.",
        f"Wrong variants caught: {sum(caught.values())} of {len(caught)}.",
        f"Speed: {report.instances_per_second:,.0f} instances a second "
        f"on {describe_devices()}, compilation apart.",
    ):
        console.print(printable(line))
