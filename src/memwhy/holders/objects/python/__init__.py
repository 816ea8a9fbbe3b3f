"""CPython's objects, frames and modules, behind one interface for every version. Of what the
program has stored, only names from its code and the lengths of containers leave this package."""
