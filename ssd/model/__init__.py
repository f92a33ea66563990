"""The network, its anchors, matching, loss and post-processing."""
