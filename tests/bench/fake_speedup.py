#!/usr/bin/env python3
"""Stands in for millrace-speedup. It is fastest with 4 micro-batches, a plan and one process."""

import json
import os
import sys
import time
from pathlib import Path

if sys.argv[1:] == ["--version"]:
    print("fake")
    sys.exit()

if os.environ["RANK"] != "0":
    sys.exit()

flags = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
time.sleep(float(flags["--seconds"]))
rate = 1000 if flags["--schedule"] == "online" or flags["--microbatches"] == "4" else 500
rate -= 100 * (int(os.environ["WORLD_SIZE"]) - 1)
plan = {"balance": [3, 5]}
if "--plan" in flags:
    assert json.loads(Path(flags["--plan"]).read_text()) == plan
    rate += 1
out = Path(flags["--out"])
out.mkdir()
run = {"samples_per_second": rate, "cuda_graphs": False, "plan": plan}
(out / "summary.json").write_text(json.dumps({"runs": [run]}))
