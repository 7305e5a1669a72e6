"""transformers' GPT-2 with distilgpt2's sizes, whole and as two stages."""

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel


class Logits(nn.Module):
    """Gives a row of logits for each token."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).logits

    def possible_cuts(self) -> list[str]:
        """How many blocks the first stage can have."""
        return [str(count) for count in range(len(self.model.transformer.h) + 1)]

    def split(self, cut: str) -> tuple[nn.Module, nn.Module]:
        """Each process updates its own copy of the tied weight, and is spared their exchange."""
        body, count = self.model.transformer, int(cut)
        return (
            nn.Sequential(_Embedding(body), *body.h[:count]),
            nn.Sequential(*body.h[count:], body.ln_f, self.model.lm_head),
        )


class _Embedding(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.words, self.positions, self.dropout = body.wte, body.wpe, body.drop

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.dropout(self.words(tokens) + self.positions(positions))
