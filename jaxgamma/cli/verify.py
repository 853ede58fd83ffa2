"""`jaxgamma verify`."""

import numpy as np
from rich.console import Console

from jaxgamma.cli.jobs import choose_jobs
from jaxgamma.cli.models import find_model
from jaxgamma.cli.options import VerifyOptions
from jaxgamma.cli.output import console_for, print_table, printable, write_json
from jaxgamma.cli.progress import Keeper
from jaxgamma.model.mdp import MDP
from jaxgamma.verification.check import Verdict
from jaxgamma.verification.plan import by_name, plan
from jaxgamma.verification.report import Report, describe_devices
from jaxgamma.verification.runner import run
from jaxgamma.verification.team import Team
from jaxgamma.verification.violations import recheck, save_violations

_FEATURES = {
    "discount_above_one": "with a discount above 1",
    "inadmissible": "inadmissible",
    "stochastic_policy": "under a stochastic policy",
}


def run_verify(options: VerifyOptions, team: Team) -> int:
    """Run, print, and return the exit status. Only the first process prints and writes."""
    found = team.together(
        lambda: {name: find_model(name, options.discount) for name in options.models}
    )
    jobs = team.together(
        lambda: choose_jobs(options, {n: model for n, (model, _) in found.items()})
    )
    team.together(lambda: plan(by_name(None), jobs))
    keeper = Keeper(options, jobs, team)
    with keeper.watching() as progress:
        report = run(None, jobs, options.seed, team=team, resume=keeper.resumed, progress=progress)
    status = team.together(lambda: _conclude(options, report, found) if team.rank == 0 else 0)
    keeper.finish()
    return team.gather(status)[0]


def _conclude(
    options: VerifyOptions, report: Report, found: dict[str, tuple[MDP, dict[str, np.ndarray]]]
) -> int:
    console = console_for(options.json)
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
    saved = save_violations(report, options.violations)
    for path in saved.values():
        console.print(printable(f"To reproduce: jaxgamma verify {path}"))
    extra = {"ok": not failures, "violations": {name: str(path) for name, path in saved.items()}}
    write_json(options.json, report.to_dict() | extra)
    return 1 if failures else 0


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
