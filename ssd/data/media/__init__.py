"""Images and video as upright uint8 RGB: the one way in for pixels."""
