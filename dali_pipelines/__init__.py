"""The code that uses NVIDIA DALI: the graph, feeding it, handing its batches to torch, and probing its decoders."""
