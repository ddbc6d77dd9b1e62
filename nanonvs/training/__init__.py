"""What train.py trains on and with: tasks, recipes, batches, the optimiser, devices and the log."""
