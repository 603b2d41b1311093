"""Adds behaviour to a workload whose class is not ours to edit."""


def add_mixin(instance: object, mixin: type) -> None:
    """Puts the methods of `mixin` in front of the instance's own, which they reach by `super()`.

    The instance becomes one of a new subclass. That keeps the name of its class, because some
    submissions tell workloads apart by it.
    """
    cls = type(instance)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    instance.__class__ = type(cls.__name__, (mixin, cls), names)
