"""Adds behaviour to a workload whose class is not ours to edit."""


def add_mixin(instance: object, mixin: type) -> None:
    """Puts the methods of `mixin` in front of the instance's own, which they reach by `super()`.

    The instance's class is replaced by a new subclass. The subclass keeps the name of the old
    class, because some submissions tell workloads apart by that name.
    """
    cls = type(instance)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    # A method that the instance holds as an attribute would hide the mixin's, so it joins a class.
    hiding = [name for name in vars(mixin) if name in vars(instance) and name[0] != "_"]
    own_methods = {name: staticmethod(vars(instance).pop(name)) for name in hiding}
    original = type(cls.__name__, (cls,), names | own_methods)
    # Python only assigns a class whose first base has the memory layout of the present class.
    same_layout = type(cls.__name__, (original,), names)
    instance.__class__ = type(cls.__name__, (same_layout, mixin, original), names)
