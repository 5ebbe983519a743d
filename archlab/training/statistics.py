"""Per-step statistics of a model's parts, packed into one vector for an all-reduce."""

import torch
from torch import Tensor

from archlab.model.sublayer import Part, find_parts
from archlab.model.transformer import Transformer


class PartStatistics:
    def __init__(self, model: Transformer) -> None:
        self.model, self.size = model, 0
        self.block_names = {  # such as `decoder.2`, as in the gradient norms
            part: name.replace(".blocks.", ".").partition(".sublayers.")[0]
            for name, part in model.named_modules()
            if isinstance(part, Part) and part.counts
        }
        if self.block_names or not all(part.steady for part in find_parts(model)):
            self.size = 1 + sum(part.counts for part in self.block_names)
        self.columns = list(self.build_row(torch.ones(self.size))[1])

    def collect_counts(self) -> list[Tensor]:
        """Return the last forward pass's data-dependent FLOP correction, then each part's sums."""
        if not self.size:
            return []
        auxiliary_outputs, device = self.model.auxiliary_outputs, self.model.device
        sums = [
            auxiliary_outputs.sums.get(part, torch.zeros(part.counts)) for part in self.block_names
        ]
        flops = torch.tensor([3 * auxiliary_outputs.flops], dtype=torch.float64)
        return [x.to(device, torch.float64) for x in (flops, *sums)]

    def build_row(self, total: Tensor) -> tuple[int, dict[str, float]]:
        """Convert `total`, a step's sum of `collect_counts`, to its FLOP correction and columns."""
        if not self.size:
            return 0, {}
        flops, *sums = total.split([1, *(part.counts for part in self.block_names)])
        return int(flops), {
            f"{name}/{block_name}": value
            for (part, block_name), part_sums in zip(self.block_names.items(), sums, strict=True)
            for name, value in part.statistics(part_sums).items()
        }
