"""What metrics.py scores with: protocols, baselines and matchers."""
