"""The DALI graphs. This package alone imports nvidia.dali, and it imports nothing from ssd."""

from dali_pipelines.detection import DetectionPipeline, Finishing, Pieces, Samples

__all__ = ["DetectionPipeline", "Finishing", "Pieces", "Samples"]
