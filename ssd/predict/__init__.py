"""A model in use: uint8 images in, boxes out, in NumPy. Nothing here imports torch."""
