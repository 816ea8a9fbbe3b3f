"""Keeps memory under names that it makes from its first argument, in the way its second says."""

import collections
import dataclasses
import sys
import types

word, way = sys.argv[1:]


class Base:
    pass


def in_slot(body):
    each = Slotted()
    setattr(each, f"slot_{word}", body)
    return each


def in_attribute(body):
    each = Derived()
    each.body = body
    return each


Derived = type(f"T_{word}", (Base,), {})
Slotted = type(f"S_{word}", (), {"__slots__": (f"slot_{word}",)})
makers = {
    "subclass": in_attribute,
    "slots": in_slot,
    "namedtuple": collections.namedtuple(f"N_{word}", [f"field_{word}"]),
    "dataclass": dataclasses.make_dataclass(f"D_{word}", [f"field_{word}"]),
}
made = sys.modules[f"module_{word}"] = types.ModuleType(f"module_{word}")
made.rows, globals()[f"global_{word}"], plain = [], [], []


def keep(body):
    if way == "module":
        sys.modules[f"module_{word}"].rows.append(body)
    elif way == "global":
        globals()[f"global_{word}"].append(body)
    else:
        plain.append(makers[way](body))


del made
for _ in sys.stdin:
    for size in range(200):
        keep(bytes(20_000 + size) + b"x")
    print(flush=True)
