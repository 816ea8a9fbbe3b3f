"""Leaks by binding a variable anew, without a pause. It prints a line for each 200 entries."""

import os
import sys
import time


class Link:
    def __init__(self, previous):
        self.previous, self.body = previous, os.urandom(8000)


class Model:
    def __init__(self):
        self.names, self.rows, self.history, self.by_id = ["a"], [], (), {}
        self.first, self.state = Link(None), None


class Slotted:
    __slots__ = ("rows",)


model, slotted, head = Model(), Slotted(), None
slotted.rows = []


def main(way):
    global head  # noqa: PLW0603
    results = []
    for number in range(1, 20_000):
        if way == "list":
            model.rows = [*model.rows, os.urandom(8000)]
        if way == "tuple":
            model.history += (os.urandom(8000),)
        if way == "dict":
            model.by_id = {**model.by_id, number: os.urandom(8000)}
        if way == "slot":
            slotted.rows = [*slotted.rows, os.urandom(8000)]
        if way == "local":
            results = [*results, os.urandom(8000)]
        if way == "attribute":
            model.state = Link(model.state)
        if way == "global":
            head = Link(head)
        if number % 200 == 0:
            print(flush=True)
        time.sleep(0.002)


main(sys.argv[1])
