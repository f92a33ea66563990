"""Which images are trained on and which are scored, and how a model knows its training images again."""
