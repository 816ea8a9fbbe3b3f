"""Keeps a little in the way that its argument names, beside much that only turns over. Does one
round of work for each line on its input."""

import collections
import functools
import itertools
import logging
import sys
import weakref
from xml.etree import ElementTree

numbers = itertools.count()
audit, index, head = [], {}, None
by_user = {user: [] for user in range(3000)}
by_session, weak_values = weakref.WeakKeyDictionary(), weakref.WeakValueDictionary()
expiring = collections.deque()
root = ElementTree.Element("export")


@functools.lru_cache(maxsize=100)
def page(number):
    return bytes(20_000 + number * 7919 % 20_000) + b"p"


def row():
    return b"r" * 500 + b"%d" % next(numbers)


class Node:
    def __init__(self, previous=None):
        self.previous, self.row = previous, row()


class Store:
    def __init__(self):
        self.max_entries, self.max_retries = 9000, 5000
        self.entries = collections.OrderedDict()


class Service:
    """Its limit could be for either container."""

    def __init__(self):
        self.capacity, self.settings, self.log = 9000, {"debug": False}, []


store, service = Store(), Service()


def plain():
    audit.append(row())


def spread():
    for _ in range(20):
        by_user[next(numbers) % len(by_user)].append(row())


def chain():
    globals()["head"] = Node(head)


def made_later():
    service.late = getattr(service, "late", [])
    service.late.append(row())


def two_containers():
    audit.append(row())
    index[len(audit)] = audit[-1]


def weak_keys():
    audit.append(Node())
    by_session[audit[-1]] = bytes(4000) + b"v"
    weak_values[len(audit)] = audit[-1]


def own_keys():
    key = Node()
    by_session[key] = [key, row()]


def hand_written_limit():
    store.entries[next(numbers)] = row()


def unclear_limit():
    service.log.append(row())


def time_to_live():
    expiring.extend((row(), row()))
    expiring.popleft()


def evicted_by_hand():
    expiring.append(row())
    if len(expiring) > 70_000:
        expiring.popleft()


def loggers():
    logging.getLogger(f"jobs.{next(numbers)}").details = row()


def elements():
    ElementTree.SubElement(root, "reading", value=row().decode())


def main():
    for _ in sys.stdin:
        for _ in range(20):
            globals()[sys.argv[1]]()
        for _ in range(150):
            page(next(numbers))
        print(flush=True)


main()
