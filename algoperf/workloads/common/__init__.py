"""Holds the layers, losses and tasks that several workloads share."""
