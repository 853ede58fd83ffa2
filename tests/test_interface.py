"""What is promised to users. A later release may add to it, and may change none of it."""

import inspect

import pytest
import typer

import jaxgamma as jg
from jaxgamma.cli import app

# ruff: noqa: E501  A signature stays on one line.
PUBLIC = """
Audit(mdp identified witness)
Average(gain bias policy status error_bound iterations)
Certificate(admissible weights policy)
Check(error tolerance applies=)
Choices(states actions= *weights= *environment= *time= *steps=)
Classes(label closed period)
Constrained(utility policy costs prices status)
Counterexample(model key check inputs=)
Fit(mdp params loss history converged at_edge steps)
Gap(utility value regret predicted_utility)
Hitting(probability time)
MDP(transition reward discount available= *states= *actions= *ends= *terminal=)
Operator(expect n_states n_actions params= *expect_policy=)
Parametric(params build)
Preferences(policies better worse *prefix= *weights= *starts=)
Report(claims coverage wrong_variants seed seconds)
Representation(mdp margin witness status)
Segments(better worse *weights=)
Solution(utility q policy status error_bound iterations)
Step(next_state reward discount)
Successors(index probability)
Trajectory(state action reward discount next_state running)
Utilities(policies values *prefix=)
admissible_discount(transition logits log_weights)
audit(environment score *samples= *tolerance= *seed=)
certify(mdp)
classes(mdp policy=)
covariance(model evidence found *method= *of= *clusters= *negative_log_likelihood=)
distribution(mdp policy start steps= *times=)
evaluate(mdp policy= *prefix=)
evaluate_finite(mdp policy steps= *final= *times=)
examples.call_option(strike=)
examples.cliff()
examples.consol()
examples.four_rooms()
examples.gridworld(layout *slip= *reward= *discount= *walls= *goals=)
examples.hills()
examples.inventory()
examples.river_swim(n_states=)
examples.slippery_cliff(discount=)
falsify(claim *models= *inputs= *max_states= *max_actions= *seed= *progress=)
fit(model evidence *optimizer= *max_steps= *progress= *penalty= *batch_size= *key= *validation=)
from_gymnasium(env discount)
from_log(source *discount= *columns= *interval= *time_format= *encoding= *states= *actions=)
from_quantecon(ddp)
from_rates(rates reward_rate= discount_rate= available= *states= *actions= *terminal=)
from_toolbox(P R discount available=)
hitting(mdp policy target *avoid=)
induced_chain(mdp policy)
load(path *discount= *reward= *sheet= *columns= *values= *encoding= *states= *actions=)
markov_chain(transition reward= discount= *states= *terminal=)
occupancy(mdp policy= start= *steps=)
optimizing_mdp(mdp gamma *solution=)
parallel(f)
plot.discount(mdp ax=)
plot.fit_progress(fit ax=)
plot.graph(mdp policy= ax=)
plot.grid(mdp values= shape= ax=)
plot.successor(mdp policy= ax=)
plot.trace(mdp distribution ax=)
plot.value_against_utility(mdp gamma ax= *policies=)
plot.verification_error(report ax=)
q_learning(key mdp steps *step_size= *initial=)
q_values(mdp utility)
random_mdp(key n_states n_actions *batch= *family= *radius= *discount= *branching= *concentration= *dtype=)
random_policy(key mdp *batch= *stochastic=)
represent(environment evidence *indifferent=)
rollout(key mdp policy start steps *restart=)
save(path mdp)
setup(*float64= *devices= *cache=)
simulate(key mdp policy start steps)
solve(mdp *initial= *tolerance= *max_steps=)
solve_average(mdp *duration= *max_steps=)
solve_constrained(mdp start costs limits)
solve_finite(mdp steps *final= *temperature=)
solve_soft(mdp temperature= *reference= *initial= *tolerance= *max_steps=)
solve_total(mdp *max_steps=)
spectral_radius(mdp policy=)
stack(models)
standard_errors(model evidence found *method= *of= *clusters= *negative_log_likelihood=)
stationary(mdp policy= start= *duration=)
step(key mdp state action)
successor(mdp policy= *features=)
summary(model evidence found *method= *of= *clusters= *negative_log_likelihood=)
tabular(transition *available= *features= *discount=)
td_learning(key mdp policy steps *step_size= *features= *weights= *initial=)
to_frame(mdp solution=)
value_gap(mdp policy gamma *solution=)
verify(claims= *instances *n_states *n_actions *seed= *models= *inputs= *record=)
with_memory(environment update *reward= *discount= *memories=)
"""
OPTIONS = {
    "solve": "model --json --csv --columns --values --interval --time-format --encoding --sheet "
    "--discount --criterion --max-steps --steps --reward",
    "chain": "model --json --csv --columns --values --interval --time-format --encoding --sheet",
    "verify": "models --instances --states --actions --seed --models --discount --claim --exact "
    "--details --json --records --table --plot --violations --checkpoint --coordinator "
    "--processes --rank",
}


def public_names():
    for prefix, module in ("", jg), ("examples.", jg.examples), ("plot.", jg.plot):
        for name in module.__all__:
            if callable(value := getattr(module, name)) and name not in ("Status", "InputError"):
                yield prefix + name, value


def arguments(value):
    """Their names, with a mark on those that have a default and before those that need naming."""
    return " ".join(
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(value).parameters.values()
        if not p.name.startswith("_")
    )


def test_public_names_and_their_arguments():
    found = sorted(f"{name}({arguments(value)})" for name, value in public_names())
    assert found == PUBLIC.strip().splitlines()
    assert set(jg.__all__) - dict(public_names()).keys() == {
        "InputError",
        "Status",
        "examples",
        "paper_claims",
    }
    assert [s.name for s in sorted(jg.Status)] == [
        "OK",
        "UNBOUNDED",
        "DIVERGENT",
        "NOT_CONVERGED",
        "INVALID",
        "INFEASIBLE",
    ]


@pytest.mark.parametrize("command", OPTIONS)
def test_options_of_the_command(command):
    declared = typer.main.get_command(app).commands[command].params
    assert " ".join(option.opts[0] for option in declared) == OPTIONS[command]


def test_every_public_name_has_an_example():
    assert [name for name, value in public_names() if ">>>" not in value.__doc__] == []
