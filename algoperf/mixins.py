"""Adds behaviour to a workload whose class is not ours to edit."""


def add_mixin(instance: object, mixin: type) -> None:
    """Puts the methods of `mixin` in front of the instance's own, which they reach by `super()`.

    The instance's class is replaced by a new subclass. The subclass keeps the name of the old
    class, because some submissions tell workloads apart by that name.
    """
    cls = type(instance)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    instance.__class__ = type(cls.__name__, (mixin, cls), names)
