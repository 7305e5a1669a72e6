"""usage: check.py BIN_FOLDER ROOT [STEP...]

Checks and times the CUDA back end, and ends with a Markdown table. This Python has torch, and ROOT
holds bench/peers. Each step has a time limit, so that a deadlock ends as a failure of that step.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from host import Host, StepError
from steps import Row, Step, all_steps

SECONDS_IN_ALL = 475


def find_cards() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ["an NVIDIA device that nvidia-smi does not name"] * Path("/dev/nvidiactl").exists()
    names = [card.replace(", ", ", driver ") for card in cards.splitlines()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return names
    # An entry is a card's number or its UUID.
    entries = [each.strip() for each in visible.split(",") if each.strip() not in ("", "-1")]
    return [names[int(each) if each.isdecimal() else 0] for each in entries]


def take(step: Step, host: Host) -> list[Row]:
    if len(host.cards) < step.gpus:
        return [Row(step.title, "", "skipped: " + ("needs two GPUs" if host.cards else "no GPU"))]
    print(f"\n== {step.title}", flush=True)
    rows: list[Row] = []
    try:
        rows.extend(step.run(host, step.title))
    except (StepError, OSError, ValueError, LookupError) as error:
        rows.append(Row(step.title, str(error), "FAILED"))
    return rows


def main(binaries: str, root: str, *chosen: str) -> int:
    start = time.monotonic()
    cards = find_cards()
    steps = all_steps()
    if unknown := set(chosen) - {step.name for step in steps}:
        sys.exit(f"no step {min(unknown)}; there are {', '.join(step.name for step in steps)}")
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        host = Host(Path(binaries).resolve(), Path(root).resolve(), Path(scratch), cards)
        steps = [step for step in steps if step.name in chosen or not chosen]
        for index, step in enumerate(steps):
            began = time.monotonic()
            later = sum(each.seconds for each in steps[index + 1 :] if each.gpus <= len(cards))
            # It may take the time that earlier and skipped steps have left, up to a point.
            host.deadline = min(start + SECONDS_IN_ALL - later, began + 3 * step.seconds)
            rows = take(step, host)
            seconds = [f"{time.monotonic() - began:.0f}"] + [""] * (len(rows) - 1)
            lines += [(*row, each) for row, each in zip(rows, seconds, strict=True)]

    kinds = "; ".join(f"{cards.count(card)} × {card}" for card in dict.fromkeys(cards))
    print(f"\n{kinds or 'No GPU'}. The check took {time.monotonic() - start:.0f} s.\n")
    print("| Step | Result | Verdict | Seconds |\n|---|---|---|--:|")
    for line in lines:
        print(f"| {' | '.join(line)} |")
    return int(any(verdict == "FAILED" for _, _, verdict, _ in lines))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
