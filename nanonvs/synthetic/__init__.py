"""Procedural scenes: the ray tracer, rooms, walks, and the pool of rendered rooms."""
