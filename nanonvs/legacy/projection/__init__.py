"""Networks whose attention is initialized as a projection: `SmallUNet`, its painter, and `AimedMMDiT`."""
