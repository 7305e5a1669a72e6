"""Sends the results of millrace-train or millrace-compare to Weights & Biases.

    pip install wandb
    python upload.py runs/cifar --project pipelines

With WANDB_MODE=offline it only writes what `wandb sync` can send later.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import wandb

# The names are those in TensorBoard.
CURVES = {
    "train.csv": {"train_loss": "train/loss", "train_accuracy": "train/accuracy", "lr": "train/lr"},
    "metrics.csv": {"test_loss": "loss/test", "test_accuracy": "accuracy/test"},
}


def rows_by_step(folder: Path) -> dict[int, dict[str, float]]:
    rows: dict[int, dict[str, float]] = defaultdict(dict)
    for name, curves in CURVES.items():
        if not (folder / name).exists():
            continue
        columns = {"samples_seen": "samples_seen", "seconds": "seconds", **curves}
        with (folder / name).open(newline="") as file:
            for row in csv.DictReader(file):
                cells = {tag: float(row[column]) for column, tag in columns.items() if row[column]}
                rows[int(row["step"])].update(cells)
    return rows


def upload(folder: Path, project: str, group: str | None) -> None:
    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    config = summary.pop("options")
    with wandb.init(project=project, group=group, name=folder.name, config=config) as run:
        for step, row in sorted(rows_by_step(folder).items()):
            run.log(row, step=step)
        run.summary.update(summary)


def main() -> None:
    parser = argparse.ArgumentParser(description="Sends a run's folder to Weights & Biases.")
    parser.add_argument("folder", type=Path, help="the --out of a run or a comparison")
    parser.add_argument("--project", default="millrace")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if not (folder / "summary.json").is_file():
        parser.error(f"{folder} has no summary.json")

    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    if "runs" not in summary:
        upload(folder, arguments.project, group=None)
        return
    # A skipped baseline has no folder.
    for name in summary.get("folders", summary["schedules"]):
        if (folder / name / "summary.json").is_file():
            upload(folder / name, arguments.project, group=folder.name)


if __name__ == "__main__":
    main()
