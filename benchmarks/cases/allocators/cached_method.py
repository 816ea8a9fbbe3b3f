"""Each request makes a repository client, one of whose methods is cached."""

import functools
import sys
import time

from pace import ticks


class Repository:
    def __init__(self, number):
        self.archive = bytes([number % 251]) * 200_000

    @functools.cache  # noqa: B019
    def first_byte(self):
        return self.archive[0]


def handle(number):
    return Repository(number).first_byte()


for number in ticks(25):
    handle(number)
time.sleep(float(sys.argv[2]))
