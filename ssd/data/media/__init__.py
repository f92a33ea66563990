"""Reading images and video as upright uint8 RGB."""
