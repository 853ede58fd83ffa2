"""The suite's results as one picture."""

from matplotlib.figure import Figure


def draw(results, title, path):
    """Models a second against size, for each task, on dense models in float64."""
    shown = [r for r in results if r["dtype"] == "float64" and r["family"] != "deterministic"]
    panels = list(dict.fromkeys((r["task"], r["family"]) for r in shown))
    names = list(dict.fromkeys(name for r in shown for name in r["contenders"]))
    columns = min(len(panels), 5) or 1
    figure = Figure(
        (max(3 * columns, 7), 1 + 2.8 * -(-len(panels) // columns)), layout="constrained"
    )
    lines = {}
    for i, (task, family) in enumerate(panels, 1):
        ax = figure.add_subplot(-(-len(panels) // columns), columns, i, xscale="log", yscale="log")
        rows = [r for r in shown if (r["task"], r["family"]) == (task, family)]
        for name in rows[0]["contenders"]:
            (lines[name],) = ax.plot(
                [r["states"] for r in rows],
                [r["contenders"][name]["models_per_second"] for r in rows],
                "o-" if name.startswith("jaxgamma") else ".--",
                color=f"C{names.index(name)}",
            )
        sizes = [r["states"] for r in rows]
        ax.set_xticks(sizes, map(str, sizes))
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        ax.set(title=task + ", constant γ" * (family == "constant"), xlabel="states")
    figure.supylabel("models a second")
    figure.suptitle(title)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns + 2)
    figure.savefig(path, dpi=100)
