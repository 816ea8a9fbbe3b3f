"""A classifier: make data, split, scale, expand and fit."""

from sklearn.datasets import make_blobs
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

data, labels = make_blobs(600_000, 10, centers=2, random_state=0)
train, test, train_labels, test_labels = train_test_split(data, labels, random_state=0)
scaled = StandardScaler().fit_transform(train)
wide = PolynomialFeatures().fit_transform(scaled)
model = RidgeClassifier().fit(wide, train_labels)
