"""Compiles the main programs for an NVIDIA H100, on a machine that need not have one.

make gpu-check

It fails on a compile error, on an all-gather, or on more launches or memory than the budget.
Nothing is run or autotuned, so the counts say how a program is built, and not how long it takes.
"""

import collections
import os
import re
import sys
import time
from typing import Any, NamedTuple

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # Only the compiler is installed.

import jax
import numpy as np
from jax.experimental import topologies

import jaxgamma as jg
from benchmarks.suite import textbook
from jaxgamma.runtime.plan import force_route
from jaxgamma.verification.claims.paper import default_claims
from jaxgamma.verification.run.plan import Job, plan
from jaxgamma.verification.run.stream import examine_share

ROUNDS = 3  # The assumed length of a loop that depends on the data.
ACTIONS = 4
REWARDS = 2000  # Of one shared environment.

# NVIDIA's published figures for the H100 SXM, in the fields of XLA's GpuTargetConfigProto.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3_350_000_000_000,
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {x}' for name, x in _H100.items())} "
    'cuda_compute_capability { major: 9 } } platform_name: "CUDA" '
    "dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }"
)


class Program(NamedTuple):
    name: str
    states: int
    budget: int | None
    """The most launches. The textbook has none, and is there for comparison."""
    gpus: int = 1
    memory: int | None = None
    """The most temporary memory, in MiB."""


PROGRAMS = [
    Program("textbook", 8, None),
    Program("solve", 8, 70),
    Program("evaluate", 8, 25),
    Program("successor", 8, 30),
    Program("textbook", 32, None),
    Program("solve", 32, 110),
    Program("solve", 8, 70, gpus=8),
    Program("shared solve", 300, 200, memory=250),
    Program("shared evaluate", 300, 50, memory=250),
    Program("verify", 3, 1100),
]
CALLS = {
    "textbook": lambda m, p: jax.vmap(textbook.solve)(m.transition, m.reward, m.discount, p),
    "solve": lambda m, _: jg.solve(m),
    "evaluate": jg.evaluate,
    "successor": jg.successor,
}


def compile_program(program: Program) -> Any:
    """For one tile on each GPU."""
    layout = f"1x1x{program.gpus}"
    gpus = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=layout)
    mesh = jax.sharding.Mesh(gpus.devices, ("batch",))

    def shapes(tree: Any, *axes: str) -> Any:
        sharding = jax.NamedSharding(mesh, jax.P(*axes))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    if program.name == "verify":
        with force_route(platform="gpu"):
            stream = plan(default_claims, [Job(1, program.states, 2)])[0].streams[0]
            arguments = (
                np.zeros(1, int),
                None,
                jax.random.key(0),
                np.int64(0),
                np.zeros(2, np.int32),
            )
            return jax.jit(examine_share(stream)).lower(*shapes(arguments)).compile()
    if program.name.startswith("shared"):
        pairs, call = (program.states, ACTIONS), CALLS[program.name.split()[1]]
        arrays = np.zeros((1, *pairs, pairs[0])), np.zeros((REWARDS, *pairs)), np.zeros(pairs)
        one = jax.jit(lambda t, rewards, policy: call(jg.MDP(t, rewards, 0.9), policy))
        return one.lower(*shapes(arrays)).compile()
    count = 4096 * program.gpus
    models = jax.eval_shape(
        lambda: jg.random_mdp(jax.random.key(0), program.states, ACTIONS, batch=count)
    )
    arguments = shapes((models, np.zeros((count, program.states), np.int32)), "batch")
    return jax.jit(CALLS[program.name]).lower(*arguments).compile()


def count_work(hlo: str) -> collections.Counter[str]:
    """Launches, and waits for the host, on the path that takes the cheaper side of each branch."""
    blocks = re.findall(r"^(ENTRY )?%(\S+) [^\n]*\{$(.*?)^\}", hlo, re.M | re.S)
    lines = {name: body.splitlines() for _, name, body in blocks}

    def of_block(name: str, repeats: int = 1) -> collections.Counter[str]:
        total = sum(map(of_instruction, lines[name]), collections.Counter())
        return collections.Counter({kind: repeats * count for kind, count in total.items()})

    def of_instruction(line: str) -> collections.Counter[str]:
        found = re.search(r" (fusion|custom-call|copy|while|conditional|call)\(", line)
        called = dict(re.findall(r"(body|condition|to_apply)=%([\w.-]+)", line))
        match found and found[1]:
            case "while" if known := re.search(r'known_trip_count":\{"n":"(\d+)', line):
                return of_block(called["body"], int(known[1]))
            case "while":
                turns = (of_block(called[part], ROUNDS) for part in ("body", "condition"))
                return sum(turns, collections.Counter(waits=ROUNDS))
            case "conditional":
                listed = re.findall(r"_computations?=(\{[^}]*|\S+)", line)
                branches = re.findall(r"%([\w.-]+)", " ".join(listed))
                cheapest = min(map(of_block, branches), key=lambda work: work["launches"])
                return cheapest + collections.Counter(waits=1)
            case "call":
                return of_block(called["to_apply"])
        return collections.Counter(launches=bool(found))

    return of_block(next(name for is_entry, name, _ in blocks if is_entry))


def main(names: list[str]) -> int:
    jax.devices()  # This loads the CUDA plugin.
    print(f"JAX {jax.__version__}, compiled for an H100 and not run.")
    print("program          states  GPUs  launches  budget  waits  temporary MiB  compile s")
    failures = []
    for program in (x for x in PROGRAMS if not names or x.name in names):
        began = time.perf_counter()
        compiled = compile_program(program)
        seconds, work = time.perf_counter() - began, count_work(hlo := compiled.as_text())
        memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(
            f"{program.name:16} {program.states:6} {program.gpus:5} {work['launches']:9} "
            f"{program.budget or '-':>7} {work['waits']:6} "
            f"{memory:14.1f} {seconds:10.1f}",
            flush=True,
        )
        if "all-gather" in hlo:
            failures.append(f"{program.name} gathers the whole batch on every GPU.")
        if program.budget and work["launches"] > program.budget:
            failures.append(f"{program.name} at {program.states} states is over its budget.")
        if program.memory and memory > program.memory:
            failures.append(f"{program.name} needs more memory than its budget.")
    print(*failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
