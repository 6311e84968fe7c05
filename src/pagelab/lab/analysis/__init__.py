"""Turns the samples of a run into confidence intervals and verdicts."""
