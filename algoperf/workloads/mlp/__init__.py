"""Multilayer perceptrons: mnist, fashion_mnist and digits."""
