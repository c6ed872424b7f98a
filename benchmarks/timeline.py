"""Trace a training job with and without priority, and draw one step of rank 0 from each trace.

    python -m benchmarks.timeline FOLDER

The traces stay in FOLDER, for Perfetto, and the picture is FOLDER/priority.png. Traces that are there already
are drawn again without a run. Needs what `python -m benchmarks` needs.
"""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.job import run_job
from benchmarks.scenario import CONTENDERS, Scenario

# On so slow a link the processes need little of the CPU, and the picture shows the link alone.
SCENARIO = Scenario("training", hosts=2, dedicated=2, rate_mbit=100, warmup=1, steps=3)
PANELS = {"kvstore-no-priority": "first in, first out", "kvstore": "with priority"}
COLOURS = {"queued": "gainsboro", "push": "tab:blue", "round": "tab:orange", "pull": "tab:green"}
WAIT_COLOUR = "tab:red"
ROUND = 3

Span = dict[str, Any]


def tracks_of_rank_0(path: Path) -> dict[str, list[Span]]:
    events = json.loads(path.read_text())
    names = [event for event in events if event["ph"] == "M"]
    process = next(one["pid"] for one in names if one["args"]["name"].startswith("worker 0 "))
    titles = {one["tid"]: one["args"]["name"] for one in names if one["pid"] == process}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event["pid"] == process:
            tracks[titles[event["tid"]]].append(event)
    return tracks


def draw(axes: Axes, tracks: dict[str, list[Span]], title: str) -> None:
    """From the first gradient of one backward pass to the first of the next."""
    keys = [spans for track, spans in tracks.items() if track.startswith("key ")]

    def issued_us(spans: list[Span], round: int) -> float:
        return float(min(span["ts"] for span in spans if span["args"]["round"] == round))

    keys.sort(key=lambda spans: issued_us(spans, ROUND))
    began_us = issued_us(keys[0], ROUND)
    step_s = (issued_us(keys[0], ROUND + 1) - began_us) / 1e6

    def bars(spans: list[Span]) -> list[tuple[float, float]]:
        return [((span["ts"] - began_us) / 1e6, span["dur"] / 1e6) for span in spans]

    for row, spans in enumerate(keys):
        spans = [span for span in spans if span["args"]["round"] == ROUND]
        axes.broken_barh(bars(spans), (row, 1), facecolors=[COLOURS[span["name"]] for span in spans])
    waits = [(start, length) for start, length in bars(tracks["waits of MainThread"]) if 0 <= start < step_s]
    axes.broken_barh(waits, (-14, 10), facecolors=WAIT_COLOUR)
    axes.axvline(step_s, color="black", linestyle="--", linewidth=1)
    waited_s = sum(length for _, length in waits)
    axes.set_title(f"{title}: a step of {step_s:.2f} s, {waited_s:.2f} s of it blocked", loc="left")
    axes.set_yticks([-9, 6, len(keys) - 4], ["training thread", "last layer", "first layer"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(len(PANELS), sharex=True, squeeze=False)[:, 0]
    for axes, (contender, title) in zip(panels, PANELS.items(), strict=True):
        if not any((folder / contender).glob("*.json")):
            os.environ["KV_TRACE"] = str(folder / contender)
            run_job(SCENARIO, CONTENDERS[contender], None)
        draw(axes, tracks_of_rank_0(max((folder / contender).glob("*.json"))), title)
    panels[-1].set_xlim(left=0)
    panels[-1].set_xlabel("seconds since the first gradient; the dashed line is the next step's")
    legend = [Patch(color=colour, label=name) for name, colour in {**COLOURS, "blocked": WAIT_COLOUR}.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=len(legend), frameon=False)
    figure.savefig(folder / "priority.png", dpi=110)


if __name__ == "__main__":
    main()
