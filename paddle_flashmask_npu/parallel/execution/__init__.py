"""Carrying out a plan on one rank, forward and backward."""
