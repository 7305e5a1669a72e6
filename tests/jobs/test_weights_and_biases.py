"""The example that sends results to Weights & Biases, in the SDK's offline mode."""

import csv
import json
import subprocess
from pathlib import Path

import pytest

UPLOAD = Path(__file__).parents[2] / "examples/weights_and_biases/upload.py"

# An offline run is a LevelDB log of protobuf records, in blocks of 32 KiB.
READ_RECORDS = """
import json, struct, sys
from google.protobuf.json_format import MessageToDict
from wandb.proto.wandb_internal_pb2 import Record
log, at, data = open(sys.argv[1], "rb").read(), 7, b""
while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) < len(log):
    _, size, kind = struct.unpack_from("<IHB", log, at)
    data, at = data + log[at + 7 : at + 7 + size], at + 7 + size
    if kind in (1, 4):
        print(json.dumps(MessageToDict(Record.FromString(data))))
        data = b""
"""


def values_in(items):
    return {
        item.get("key") or item["nestedKey"][0]: json.loads(item["valueJson"]) for item in items
    }


def test_each_run_of_a_comparison_arrives_with_its_curves(sdk, env, data, tmp_path, monkeypatch):
    python = sdk("wandb")
    monkeypatch.setitem(env, "WANDB_MODE", "offline")
    monkeypatch.setitem(env, "WANDB_ERROR_REPORTING", "false")
    flags = ["--data", data, "--model", "mnist-small", "--balance", "5,5", "--out", "study"]
    subprocess.run(["millrace-compare", *flags], cwd=tmp_path, env=env, check=True)
    python(UPLOAD, "study", cwd=tmp_path)

    names = []
    for log in tmp_path.glob("wandb/offline-run-*/*.wandb"):
        records = [json.loads(line) for line in python("-c", READ_RECORDS, log).stdout.splitlines()]
        run = next(record["run"] for record in records if "run" in record)
        names.append(run["displayName"])
        assert run["runGroup"] == "study"
        assert values_in(run["config"]["update"])["model"] == "mnist-small"

        history = [values_in(each["history"]["item"]) for each in records if "history" in each]
        folder = tmp_path / "study" / names[-1]
        with (folder / "train.csv").open() as file:
            losses = [float(row["train_loss"]) for row in csv.DictReader(file)]
        assert [row["train/loss"] for row in history] == pytest.approx(losses)
        summary = json.loads((folder / "summary.json").read_text())
        assert history[-1]["accuracy/test"] == summary["test_accuracy"]
    assert sorted(names) == ["online", "sequential"]
