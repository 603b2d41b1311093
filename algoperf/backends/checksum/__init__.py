"""Computes checksums on the device, so that ranks can compare arrays without copying them."""
