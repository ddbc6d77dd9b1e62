"""Tools that run from a clone, as `python -m scripts.NAME`."""
