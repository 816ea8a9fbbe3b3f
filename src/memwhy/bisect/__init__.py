"""Runs a job again and again, for `memwhy bisect` and `memwhy try`.

`git`, `package` and `env` are the three forms of `bisect`. Each gives a `search.Search` a function
that prepares one trial, in a copy of the checkout or the environment. `remedies` is `try`. Nothing
here prints. The package may import `comparison`, `record` and all below them.
"""
