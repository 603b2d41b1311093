"""Checksums that a device computes, so that ranks can compare arrays without copying them."""
