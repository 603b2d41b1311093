"""Layers, losses and tasks that several workloads share."""
