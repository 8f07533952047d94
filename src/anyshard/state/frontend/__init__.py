"""The protocol between `state/` and the front ends, of which there is one for each framework.

`state/` turns a user's state dict into named shards and back, and imports no framework. It asks
a value's `Framework` what the value is, and gets a *view* of it: a `ModuleView`, an
`OptimizerView` or a `SchedulerView`. A view hides wrappers and parallelism. It names tensors as
an unwrapped, unsharded model would, and says which boxes of them this rank holds.

Views are made afresh for each save and each load. Nothing here communicates with other ranks
unless its docstring says "Collective". `Any` stands for a framework's own object, or for whatever
the user keeps in one.
"""
