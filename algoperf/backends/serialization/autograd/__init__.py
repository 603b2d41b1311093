"""Saves how a tensor stands to autograd, whose graphs no checkpoint can hold."""
