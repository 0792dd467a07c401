"""Time against peak memory, one panel for each workload."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from fullres.sizes import GIB

from .labels import label
from .peers import PEERS
from .workloads import WORKLOADS

_OURS = "tab:red"
_COLOURS = ["black", "tab:gray", "tab:olive", "tab:blue", "tab:green", "tab:cyan", "tab:purple"]
_PEER_STYLES = {
    name: {"color": colour, "marker": marker}
    for name, colour, marker in zip(PEERS, _COLOURS, "sDP^vX<", strict=True)
}


def draw(results, path):
    figure = Figure(figsize=(max(8, 3.7 * len(results)), 4.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, (name, sides) in zip(panels, results.items()):
        _draw_sides(panel, {key: record for key, record in sides.items() if "over_plain" in record})
        panel.set_title(WORKLOADS[name].title, fontsize=10)
        panel.set_xlabel("peak memory (GiB)")
        panel.set_xlim(0, 1.05 * panel.get_xlim()[1])
        panel.grid(alpha=0.25)
        handles, labels = panel.get_legend_handles_labels()
        legend.update(zip(labels, handles))
    panels[0].set_ylim(0, 1.05 * panels[0].get_ylim()[1])
    panels[0].set_ylabel("step time over plain, on a CPU")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.hashsalt": "fullres", "svg.fonttype": "none"}):  # for small diffs
        figure.savefig(path, metadata={"Date": None})


def _draw_sides(panel, sides):
    def points(*names):
        records = [sides[name] for name in names if name in sides]
        return [r["peak_bytes"] / GIB for r in records], [r["over_plain"] for r in records]

    panel.plot(*points("tight", "loose", "unneeded"), "o-", color=_OURS, label="fullres")
    for name, record in sides.items():
        if name == "throttled":
            panel.plot(*points(name), "o", color=_OURS, mfc="none", label="fullres, slow disk")
        elif name == "floor":
            panel.axhline(record["over_plain"], color="gray", ls=":", label=label(name, record))
        elif name in PEERS:
            panel.plot(*points(name), ls="", label=label(name, record), **_PEER_STYLES[name])
