"""`aimdo demo`: a model larger than the budget, a second that displaces part of it, then the first again."""

import time

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

import aimdo
from aimdo.backends.platforms.ram import machine_memory
from aimdo.util.display import replace_unencodable_output
from aimdo.util.sizes import MiB, format_size, parse_size

_WIDTH = 1024
_LAYER_BYTES = 4 * _WIDTH**2
_LEAST_BUDGET = 128 * MiB
_STEPS = 3
_BAR = 24


class Stack(nn.Module):
    """Residual layers with random weights."""

    def __init__(self, nbytes: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(round(nbytes / _LAYER_BYTES)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        return x


class Large(Stack):
    """One and a half times the budget."""


class Small(Stack):
    """Half the budget."""


def _bar(vbar: aimdo.VBAR, cell_bytes: float, colour: str) -> Text:
    """Draw the VBAR's residency, with one character for every `cell_bytes` of addresses."""
    pages, width = vbar.residency(), round(vbar.size / cell_bytes)
    bar = Text()
    for column in range(width):
        resident = pages[(2 * column + 1) * len(pages) // (2 * width)] & aimdo.Residency.RESIDENT
        bar.append("#" if resident else ".", style=colour if resident else "dim")
    return bar.append(f" {sum(map(bool, pages)) / len(pages):4.0%}")


@torch.no_grad()
def run(device: str | None, budget_text: str, policy: str) -> int:
    budget, most = parse_size(budget_text, "--budget"), machine_memory().free // 4
    if not _LEAST_BUDGET <= budget <= most:
        raise ValueError(f"the demo needs a --budget from {format_size(_LEAST_BUDGET)} to {format_size(most)}.")
    replace_unencodable_output()
    console = Console(highlight=False)
    with aimdo.init(device, policy=policy) as pager:
        torch.manual_seed(0)
        large, small = Large(1.5 * budget), Small(0.5 * budget)
        x = torch.randn(16, _WIDTH, device=pager.device)
        torch.tanh(x[0, :1])  # on a CPU, the first tanh may give other bits if several threads share it
        ordinary: dict[Stack, torch.Tensor] = {}
        for model in large, small:
            ordinary[model] = model.to(pager.device)(x)
            aimdo.offload(model.cpu(), device=pager.device, budget=budget)
            pager.budget = None  # the next ordinary run needs the room
        pager.budget = budget
        vbars = {vbar.name: vbar for vbar in pager.vbars}

        table = Table(box=None, pad_edge=False, caption="#: resident   .: streamed", caption_justify="left")
        for heading in "call", *(f"{name}, {format_size(vbars[name].size)}" for name in ("Large", "Small")):
            table.add_column(heading, no_wrap=True)
        for heading in "uploaded", "ms", "output":
            table.add_column(heading, justify="right", no_wrap=True)
        all_same = True
        for model in large, small, large:
            for step in range(_STEPS):
                uploaded, start = pager.stats().uploaded_bytes, time.perf_counter()
                same = torch.equal(model(x), ordinary[model])
                milliseconds = (time.perf_counter() - start) * 1000
                all_same &= same
                table.add_row(
                    type(model).__name__ if step == 0 else "",
                    _bar(vbars["Large"], vbars["Large"].size / _BAR, "blue"),
                    _bar(vbars["Small"], vbars["Large"].size / _BAR, "dark_orange"),
                    format_size(pager.stats().uploaded_bytes - uploaded),
                    f"{milliseconds:.0f}",
                    "same" if same else "[red]WRONG",
                )
        console.print(f"Two models on {pager.device}, with a budget of {format_size(budget)}\n")
        console.print(table)
    verdict = "Every output is identical to" if all_same else "[red]An output differs from"
    console.print(f"\n{verdict} that of an ordinary run.")
    return 0 if all_same else 1
