"""Runs unmodified PyTorch programs on a virtual GPU cluster.

    lockstep simulate --gpus 8 -- torchrun --nproc-per-node 8 train.py

A program never needs to import this package.
"""
