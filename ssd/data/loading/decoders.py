"""The ways of decoding a batch, in the order in which a run falls back through them."""

import logging
from dataclasses import dataclass

from ssd.errors import UserError

log = logging.getLogger(__name__)
GPU_WINDOW = "gpu-window"  # DALI decodes only the crop's window, on the GPU
GPU_IMAGE = "gpu-image"  # DALI decodes the whole image on the GPU, and then cuts the window out
CPU_WINDOW = "cpu-window"  # DALI decodes the window on the CPU, and does the rest on the run's device
PILLOW = "pillow"
DECODERS = (GPU_WINDOW, GPU_IMAGE, CPU_WINDOW, PILLOW)


def best_decoder(device_type: str) -> str:
    """DALI knows only CUDA devices and the CPU."""
    return {"cuda": GPU_WINDOW, "cpu": CPU_WINDOW}.get(device_type, PILLOW)


@dataclass
class Decoding:
    """The decoder that a run uses, and why. All of the run's loaders share one, so a change holds for all."""

    decoder: str
    reason: str = "it is the first choice on this device"
    needs_dali: bool = False  # the user gave --loader dali
    failed_batches: int = 0  # on which this decoder raised an error although Pillow could read every file

    def fall_back(self, cause: str) -> None:
        following = DECODERS[DECODERS.index(self.decoder) + 1]
        if following == PILLOW and self.needs_dali:
            raise UserError(
                f"--loader dali does not work here: {cause}. DALI needs Linux and a build that suits the GPU's "
                "driver (see docs/gpu.md). Install that, or use --loader torch."
            )
        replacement = "the torch loader" if following == PILLOW else f"the decoder {following}"
        log.warning(f"DALI's decoder {self.decoder} does not work here ({cause}), so {replacement} is used.")
        self.decoder, self.reason, self.failed_batches = following, f"{self.decoder} failed: {cause}", 0

    def describe(self) -> str:
        return f"Loader: {self.loader}, with the decoder {self.decoder} ({self.reason})."

    @property
    def loader(self) -> str:
        return "torch" if self.decoder == PILLOW else "dali"

    def summary(self) -> dict[str, str]:
        return {"loader": self.loader, "decoder": self.decoder, "decoder_reason": self.reason}
