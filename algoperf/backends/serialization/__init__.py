"""Saves a submission's state as JSON and arrays, and restores it into a fresh state.

Nothing is pickled, and code is never saved. On a resume, the harness calls `init_optimizer_state`
again. Its result, the *fresh state*, supplies the functions and objects, and the saved values are
written into those.

`encode` walks a state and `decode` rebuilds it. Both use one `handlers.TypeHandler` for each type
of value, and a `registry.ObjectRegistry` of the fresh state's objects. A `model.ModelSaver` adds
what is particular to the framework. An object whose attributes cannot all be saved is saved through
its own `state_dict`, by `state_dicts`.
"""
