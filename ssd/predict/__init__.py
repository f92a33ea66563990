"""Prediction with a trained model: uint8 images in, boxes out, as NumPy arrays.

Only the modules that wrap a torch model import torch when they are loaded, so an exported model runs without it.
"""
