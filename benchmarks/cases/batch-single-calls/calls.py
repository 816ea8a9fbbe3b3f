"""Scripts that spend most of their time in one library call, and then finish."""

import sys
import tempfile


def forest():
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    features, labels = make_classification(40_000, 30, flip_y=0.3, random_state=0)
    RandomForestClassifier(40).fit(features, labels)


def workbook():
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for number in range(120_000):
        sheet.append([number, f"name {number}", number / 2, number % 7, "x", number * 3])
    with tempfile.NamedTemporaryFile(suffix=".xlsx") as file:
        book.save(file.name)
        openpyxl.load_workbook(file.name)


def apply():
    import pandas as pd

    frame = pd.DataFrame({"id": range(1_500_000), "count": 3})
    frame["label"] = frame.apply(lambda row: f"{row.id:060} of {row['count']}", axis=1)


{"forest": forest, "workbook": workbook, "apply": apply}[sys.argv[1]]()
