"""Classification metrics, their confidence intervals, and paired tests between two models."""
