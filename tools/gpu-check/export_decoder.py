"""usage: export_decoder.py FOLDER

Writes a small transformer with tied weights, and tokens for it. `./dev gpu-check` runs this where
it builds, since the other host need not have the Python package.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import millrace
from millrace import _C

TOKENS, LENGTH, WIDTH = 20, 12, 16


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.size(1))
        later = places > places[:, None]
        hidden = self.blocks(self.embedding(tokens) + self.positions(places), later, is_causal=True)
        return nn.functional.linear(hidden, self.embedding.weight).transpose(1, 2)


def write(folder: Path) -> None:
    torch.manual_seed(0)
    rows = torch.randint(TOKENS, (64, LENGTH + 1))
    folder.mkdir(exist_ok=True)
    millrace.export(Decoder().double(), rows[:2, :-1], folder / "decoder.millrace")
    for split in ("train", "test"):
        tensors = {"inputs": rows[:, :-1], "targets": rows[:, 1:]}
        _C.write_safetensors(folder / f"{split}.safetensors", tensors, {})


if __name__ == "__main__":
    write(Path(sys.argv[1]))
