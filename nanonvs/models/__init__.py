"""The papers' networks at small size, the depth network, URoPE, and the layers that our own networks share."""
