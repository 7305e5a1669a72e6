"""The peak memory of each process that trains a GPT-2 of 640 million parameters, built on meta.

usage: [torchrun --nproc-per-node N] large_model.py FOLDER

It plans, resumes from FOLDER if that has a checkpoint, trains three steps, and saves there.
"""

import gc
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import millrace

ROWS, LENGTH, STEPS = 4, 16, 3
# The weight, its gradient and Adam's two moments.
COPIES = 4


def mebibytes(field: str) -> float:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / 1024


def main(folder: Path) -> None:
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(n_embd=1280, n_layer=29, n_head=20, use_cache=False))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    tokens = torch.randint(50257, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens, "labels": tokens}
    gc.collect()
    libraries, start = mebibytes("VmRSS"), time.monotonic()
    options: dict[str, Any] = {
        "schedule": "1f1b",
        "microbatches": 2,
        "stages": millrace.rank_count(),
    }
    with millrace.Pipeline(
        model, (batch, None), loss="model", optimizer=optimizer, keep_outputs=False, **options
    ) as pipeline:
        planned = time.monotonic()
        first = pipeline.load(folder).steps if (folder / "checkpoint.json").exists() else 0
        for _ in range(STEPS):
            pipeline.push(batch)
        pipeline.save(folder)
        losses = [f"{result.loss:.3f}" for result in pipeline.results()]
    own = sum(each.nbytes for each in model.parameters() if not each.is_meta) * COPIES / 2**20
    peak = mebibytes("VmHWM")
    if millrace.rank() == 0:
        count = sum(parameter.numel() for parameter in model.parameters())
        print(f"{count:,} parameters, planned in {planned - start:.0f} s: {pipeline.plan.balance}")
        print(f"losses from step {first + 1}: {', '.join(losses)}")
    print(
        f"rank {millrace.rank()}: peak {peak:,.0f} MiB, of which the libraries {libraries:,.0f}; "
        f"its share {own:,.0f}; the rest is {(peak - libraries) / own:.2f} times that"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
