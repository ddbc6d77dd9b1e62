"""Photos with cameras: the scene type, its readers and its scale."""
