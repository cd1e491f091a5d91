"""This folder goes on ``PYTHONPATH``, so it holds ``sitecustomize`` and nothing else."""
