"""Our plane-sweep network, `StereoNet`."""
