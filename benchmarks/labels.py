"""What the table and the plot call a side."""

from fullres.sizes import format_size

from .peers import PEERS


def label(side_name, record):
    trial = record["trial"]
    if side_name == "floor":
        return "arithmetic floor"
    if side_name == "unneeded":
        return "fullres, budget not needed"
    if trial["budget"] is None:
        return PEERS[side_name].title
    store = f", store at {trial['disk_rate'] / 1e6:.0f} MB/s" if trial["disk_rate"] else ""
    return f"fullres, {format_size(trial['budget'])}{store}"
