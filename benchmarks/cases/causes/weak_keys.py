import weakref

from pace import ticks


class Session:
    alive = []  # noqa: RUF012


details = weakref.WeakKeyDictionary()
for n in ticks(100):
    session = Session()
    details[session] = b"x" * (40_000 + n)
    Session.alive.append(session)
