"""The parts of viewer.py: the server, the model's session, and each browser tab's state, panel and camera."""
