"""The search loop and its samplers: the only package that imports Optuna."""
