"""Reads CPython's objects, frames and modules from outside, with one interface for every version.

The program's data stays private: only names from its code and the lengths of containers leave this
package.
"""
