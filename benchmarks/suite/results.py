"""The suite's results as a table and as a chart."""

from benchmarks.suite.rows import MAIN


def write_table(results, title, path):
    lines = [
        title,
        "",
        "| task | states | actions | dtype | models | contender | µs each | ratio | first, s |",
        "|---|---:|---:|---|---|---|---:|---:|---:|",
    ]
    for result in results:
        row = " | ".join(str(result[x]) for x in ("task", "states", "actions", "dtype", "family"))
        for name, x in result["contenders"].items():
            each, first = 1e6 / x["models_per_second"], x["first_call_seconds"]
            lines.append(f"| {row} | {name} | {each:.3g} | {x['ratio']:.2f} | {first:.1f} |")
    path.write_text("\n".join(lines) + "\n", "utf-8")


def write_chart(results, title, path):
    """The speed of the plain call against size, in float64, as a multiple of plain JAX's."""
    from matplotlib.figure import Figure

    figure, lines = Figure((10, 3.4), layout="constrained"), {}
    for ax, task in zip(figure.subplots(1, len(MAIN), sharey=True), MAIN, strict=True):
        rows = [r for r in results if (r["task"], r["dtype"]) == (task, "float64")]
        for family, actions in dict.fromkeys((r["family"], r["actions"]) for r in rows):
            own = [r for r in rows if (r["family"], r["actions"]) == (family, actions)]
            points = sorted((r["states"], r["contenders"]["jaxgamma"]["ratio"]) for r in own)
            name = f"{family}, {actions} actions"
            colour = lines[name].get_color() if name in lines else f"C{len(lines)}"
            (lines[name],) = ax.plot(*zip(*points, strict=True), "o-", color=colour, markersize=3)
        sizes = sorted({r["states"] for r in rows})
        ax.axhline(1, color="0.5", linestyle="--")
        ax.set(title=task, xlabel="states", xscale="log")
        ax.set_xticks(sizes, map(str, sizes), fontsize=6)
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    figure.axes[0].set(ylabel="speed (plain JAX = 1)", ylim=(0, None))
    figure.suptitle(title, fontsize=9)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
