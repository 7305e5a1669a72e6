"""Fine-tunes distilgpt2 on a text file.

usage: fine_tune_gpt2.py TEXT_FILE OUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import millrace

NAME, LENGTH, BATCH_SIZE = "distilbert/distilgpt2", 128, 8
text_file, out = sys.argv[1:]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).train()
tokens = torch.tensor(tokenizer.encode(Path(text_file).read_text("utf-8-sig"), verbose=False))
if len(tokens) < 2 * LENGTH * BATCH_SIZE:
    sys.exit(f"{text_file} has {len(tokens)} tokens; give at least {2 * LENGTH * BATCH_SIZE}")
rows = tokens.unfold(0, LENGTH, LENGTH)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, *batches = ({"input_ids": each, "labels": each} for each in rows.split(BATCH_SIZE))

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
with millrace.Pipeline(
    model, (held_out, None), loss="model", optimizer=optimizer, clip_norm=1, keep_outputs=False
) as pipeline:
    print(f"{pipeline.plan}\nheld-out loss before: {pipeline.evaluate(held_out).loss:.3f}")
    for batch in batches:
        pipeline.push(batch)
        scheduler.step()
        for result in pipeline.results():
            print(f"step {result.index + 1} of {len(batches)}: loss {result.loss:.3f}")
    pipeline.drain()
    print(f"held-out loss after: {pipeline.evaluate(held_out).loss:.3f}")

if millrace.rank() == 0:
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
