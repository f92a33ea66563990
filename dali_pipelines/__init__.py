"""The DALI graphs. This package alone imports nvidia.dali, and it imports nothing from ssd."""

from dali_pipelines.detection import Rows, detection_pipeline

__all__ = ["Rows", "detection_pipeline"]
