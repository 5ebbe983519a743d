"""Select the fastest kernel that meets a run's requirements."""

from archlab.model.kernels.chunked import Chunked
from archlab.model.kernels.flash import Flash
from archlab.model.kernels.kernel import Kernel, KernelRequirements
from archlab.model.kernels.sdpa import Sdpa
from archlab.model.kernels.tiled import Tiled


class Auto(Kernel):
    name = "auto"

    def resolve_kernel(self, needs: KernelRequirements) -> Kernel:
        if not Flash().lacks(needs):
            return Flash()
        # Without a backward pass, chunking has no overhead and avoids a quadratic mask.
        if not needs.training:
            return Chunked(queries=1024)
        # Tiles are too small for intra-op parallelism, and are computed in float32.
        prefers_tiled = needs.threads == 1 and not needs.half_precision and needs.mask == "rule"
        return Tiled(needs.head) if prefers_tiled and not Tiled().lacks(needs) else Sdpa()
