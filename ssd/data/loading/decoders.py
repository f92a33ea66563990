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
    """Return the preferred decoder for a torch device type. DALI supports only CUDA devices and the CPU."""
    return {"cuda": GPU_WINDOW, "cpu": CPU_WINDOW}.get(device_type, PILLOW)


@dataclass
class Decoding:
    """The decoder that a run uses, and why. The run's loaders share one instance, so a fallback applies to all."""

    decoder: str
    reason: str = "it is the first choice on this device"
    needs_dali: bool = False  # the user gave --loader dali
    failed_batches: int = 0  # batches on which this decoder raised an error although Pillow could read every file

    def fall_back(self, cause: str) -> None:
        """Switch to the next decoder in `DECODERS`, and log a warning that gives `cause`.

        Raises UserError if only Pillow is left and the user asked for DALI.
        """
        next_decoder = DECODERS[DECODERS.index(self.decoder) + 1]
        if next_decoder == PILLOW and self.needs_dali:
            raise UserError(
                f"--loader dali does not work here: {cause}. DALI needs Linux and a build that suits the GPU's "
                "driver (see docs/gpu.md). Install that, or use --loader torch."
            )
        replacement = "the torch loader" if next_decoder == PILLOW else f"the decoder {next_decoder}"
        log.warning(f"DALI's decoder {self.decoder} does not work here ({cause}), so {replacement} is used.")
        self.reason = f"{self.decoder} failed: {cause}"
        self.decoder = next_decoder
        self.failed_batches = 0

    def describe(self) -> str:
        """Return a line for the log that names the loader, the decoder and the reason for the choice."""
        return f"Loader: {self.loader}, with the decoder {self.decoder} ({self.reason})."

    @property
    def loader(self) -> str:
        """The value of --loader that this decoder belongs to: "torch" or "dali"."""
        return "torch" if self.decoder == PILLOW else "dali"

    def summary(self) -> dict[str, str]:
        """Return the entries about decoding for a run's summary."""
        return {"loader": self.loader, "decoder": self.decoder, "decoder_reason": self.reason}
