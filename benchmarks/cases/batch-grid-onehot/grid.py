"""A dense one-hot encoding makes the peak of joblib workers, whose stacks lack this file."""

import numpy as np
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

rng = np.random.default_rng(0)
X, y = rng.integers(0, 500, (30_000, 2)), rng.integers(0, 2, 30_000)
model = make_pipeline(
    OneHotEncoder(sparse_output=False, handle_unknown="ignore"), SGDClassifier(max_iter=5, tol=None)
)
GridSearchCV(
    model, {"sgdclassifier__alpha": np.logspace(-4, 0, 6)}, cv=3, n_jobs=2, refit=False
).fit(X, y)
