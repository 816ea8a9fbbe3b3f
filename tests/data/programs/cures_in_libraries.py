"""As cures.py, for the cures that need a library which the other tests do not."""

import ctypes
import itertools
import os
from ctypes import byref, c_void_p

from cures import SIZE, kept, main, payload


def django_debug(cured):
    from django.conf import settings
    from django.db import connection

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(DEBUG=not cured, DATABASES={"default": database})
    while True:
        with connection.cursor() as cursor:
            cursor.execute("select %s", [payload().hex()])
        yield


def tensor_graph(cured):
    import torch

    weights = torch.ones(SIZE * 4, requires_grad=True)
    while True:
        loss = (weights * torch.rand(SIZE * 4)).sum()
        yield kept.append(loss.item() if cured else loss)


def tensor_view(cured):
    import torch

    weights = torch.ones(8, SIZE * 2, requires_grad=True)
    while True:
        head = (weights * 2)[0, :4].detach()
        yield kept.append(head.clone() if cured else head)


def duckdb_transaction(cured):
    import duckdb
    import numpy as np
    import pandas as pd

    db = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    db.execute("create table sums (total double)")
    db.begin()
    while True:
        db.register("incoming", pd.DataFrame({"value": np.ones(SIZE * 20)}))
        db.execute("insert into sums select sum(value) from incoming")
        db.unregister("incoming")
        yield cured and db.commit().begin()


def qt_objects(cured):
    os.environ["QT_QPA_PLATFORM"] = "offscreen"
    from PySide6 import QtCore, QtWidgets

    app = QtWidgets.QApplication([])
    window = QtWidgets.QWidget()
    while True:
        menu = QtWidgets.QMenu(payload().hex(), window)
        if cured:
            menu.deleteLater()
        yield app.sendPostedEvents(None, QtCore.QEvent.Type.DeferredDelete)


def orm_session(cured):
    from sqlalchemy import Column, Integer, LargeBinary, create_engine, orm

    class Row(orm.declarative_base()):
        __tablename__ = "rows"
        number, body = Column(Integer, primary_key=True), Column(LargeBinary)

    engine = create_engine("sqlite://")
    Row.metadata.create_all(engine)
    session = orm.Session(engine)
    while True:
        row = Row()
        row.source = payload(SIZE * 4)
        session.add(row)
        yield cured and session.commit()


def axes(cured):
    from matplotlib.figure import Figure

    plot = Figure().subplots()
    [line] = plot.plot([])
    while True:
        points = range(1000), range(1000)
        yield line.set_data(*points) if cured else plot.plot(*points)


def figures(cured):
    import gc

    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    plt.rcParams["figure.max_open_warning"] = 0
    for number in itertools.count():
        figure = plt.figure()
        if cured:
            plt.close(figure)
        yield number % 20 == 19 and gc.collect()


def openssl(cured):
    import ssl

    crypto = ctypes.CDLL("libcrypto.so.3")
    crypto.d2i_X509.restype = c_void_p
    data = ssl.create_default_context().get_ca_certs(binary_form=True)[0]
    while True:
        made = [crypto.d2i_X509(None, byref(ctypes.c_char_p(data)), len(data)) for _ in range(2)]
        yield cured and [crypto.X509_free(c_void_p(each)) for each in made]


def sqlite(cured):
    library, db, statement = ctypes.CDLL("libsqlite3.so.0"), c_void_p(), c_void_p()
    library.sqlite3_open(b":memory:", byref(db))
    while True:
        text = f"select '{payload().hex()}'".encode()
        library.sqlite3_prepare_v2(db, text, -1, byref(statement), None)
        yield cured and library.sqlite3_finalize(statement)


def zlib(cured):
    library = ctypes.CDLL("libz.so.1")
    while True:
        stream = ctypes.create_string_buffer(112)
        library.deflateInit_(stream, 1, b"1", len(stream))
        yield cured and library.deflateEnd(stream)


def curl(cured):
    library = ctypes.CDLL("libcurl.so.4")
    library.curl_easy_init.restype = c_void_p
    while True:
        handle = c_void_p(library.curl_easy_init())
        yield cured and library.curl_easy_cleanup(handle)


def libxml2(cured):
    library = ctypes.CDLL("libxml2.so.2")
    library.xmlReadMemory.restype = c_void_p
    while True:
        text = f"<row>{payload().hex()}</row>".encode()
        document = c_void_p(library.xmlReadMemory(text, len(text), None, None, 0))
        yield cured and library.xmlFreeDoc(document)


def numba(cured):
    import numba as compiler

    scale = compiler.njit(lambda value, factor: value * factor)
    for step in itertools.count():
        yield scale(2.0, step) if cured else compiler.njit(lambda x: x * step)(2.0)  # noqa: B023


def torch_compile(cured):
    import torch

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    shift = torch.compile(lambda x, by: x.sin().exp() + len(by), backend="aot_eager")
    for step in itertools.count():
        yield shift(torch.ones(4), torch.tensor([step]) if cured else str(step))


def tf_function(cured):
    import tensorflow as tf

    shift = tf.function(lambda x, by: tf.exp(tf.cos(tf.sin(x))) + by)
    for step in itertools.count():
        yield shift(tf.ones(4), tf.constant(float(step)) if cured else float(step))


if __name__ == "__main__":
    main(globals())
