"""Small estimators of many kinds, each trained and converted when it is asked for."""

from functools import partial
from itertools import product

import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common import data_types
from sklearn import ensemble, feature_selection, impute, linear_model, preprocessing, svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cluster import KMeans
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import BernoulliNB, GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

_rng = np.random.default_rng(0)
X = _rng.standard_normal((500, 6))
X[:, 4:] = _rng.integers(0, 9, (500, 2))
HOLES = np.where(_rng.random(X.shape) < 0.1, np.nan, X)
Y = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 4] % 3 - 1 + 0.3 * _rng.standard_normal(500)
THREE = np.digitize(Y, [-0.6, 0.6])
LABELS = {
    "two": (Y > 0).astype(int),
    "three": THREE,
    "numbers": np.array([-3, 7])[(Y > 0).astype(int)],
    "two words": np.array(["no", "yes"])[(Y > 0).astype(int)],
    "words": np.array(["low", "middle", "high"])[THREE],
}
TYPES = {
    "float32": data_types.FloatTensorType,
    "float64": data_types.DoubleTensorType,
    "int64": data_types.Int64TensorType,
}
logistic, tree = linear_model.LogisticRegression, partial(DecisionTreeClassifier, max_depth=4)
VOTERS = [("a", logistic()), ("b", tree())]
COLUMNS = [
    ("numbers", preprocessing.StandardScaler(), [0, 1, 2, 3]),
    ("kinds", preprocessing.OneHotEncoder(handle_unknown="ignore"), [4, 5]),
]
# With larger coefficients, a linear machine's float32 sums cancel to 1e-4, in ONNX Runtime too.
MACHINES = [{"kernel": "linear", "C": 0.05}, *({"kernel": k} for k in ("poly", "rbf", "sigmoid"))]
CLASSIFIERS = [
    logistic(),
    linear_model.RidgeClassifier(),
    linear_model.SGDClassifier(loss="log_loss"),
    linear_model.SGDClassifier(loss="modified_huber"),
    linear_model.Perceptron(),
    LinearDiscriminantAnalysis(),
    svm.LinearSVC(),
    *(svm.SVC(**machine) for machine in MACHINES),
    svm.SVC(probability=True),
    svm.NuSVC(probability=True),
    DecisionTreeClassifier(),
    ensemble.RandomForestClassifier(10),
    ensemble.RandomForestClassifier(9, max_depth=3),
    ensemble.ExtraTreesClassifier(12),
    ensemble.GradientBoostingClassifier(n_estimators=10),
    ensemble.HistGradientBoostingClassifier(max_iter=10),
    ensemble.AdaBoostClassifier(n_estimators=5),
    ensemble.BaggingClassifier(tree(), 3, max_features=0.7),
    ensemble.VotingClassifier(VOTERS, voting="soft", flatten_transform=False),
    ensemble.VotingClassifier(VOTERS, flatten_transform=False),
    ensemble.StackingClassifier(VOTERS),
    CalibratedClassifierCV(svm.LinearSVC(), cv=2),
    CalibratedClassifierCV(tree(), cv=2, method="isotonic"),
    OneVsRestClassifier(logistic()),
    OneVsOneClassifier(svm.LinearSVC()),
    GaussianNB(),
    BernoulliNB(),
    KNeighborsClassifier(),
    MLPClassifier((8,), max_iter=20),
    make_pipeline(preprocessing.StandardScaler(), PCA(3), svm.SVC()),
    make_pipeline(ColumnTransformer(COLUMNS), logistic()),
]
REGRESSORS = [
    linear_model.LinearRegression(),
    linear_model.BayesianRidge(),
    linear_model.HuberRegressor(),
    svm.LinearSVR(),
    *(svm.SVR(**machine) for machine in MACHINES),
    DecisionTreeRegressor(),
    ensemble.RandomForestRegressor(10),
    ensemble.GradientBoostingRegressor(n_estimators=10),
    ensemble.HistGradientBoostingRegressor(max_iter=10),
    ensemble.AdaBoostRegressor(n_estimators=5),
    ensemble.BaggingRegressor(n_estimators=3),
    MultiOutputRegressor(svm.SVR()),
    KNeighborsRegressor(),
    MLPRegressor(hidden_layer_sizes=(8,), max_iter=20),
]
OTHERS = [
    svm.OneClassSVM(),
    ensemble.IsolationForest(n_estimators=4),
    ensemble.RandomTreesEmbedding(3, sparse_output=False),
    KMeans(3),
    GaussianMixture(2),
    preprocessing.MinMaxScaler(),
    preprocessing.MaxAbsScaler(),
    preprocessing.RobustScaler(),
    *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
    preprocessing.Binarizer(threshold=0.5),
    preprocessing.PolynomialFeatures(),
    preprocessing.PowerTransformer(),
    preprocessing.KBinsDiscretizer(3, encode="onehot-dense"),
    preprocessing.KBinsDiscretizer(3, encode="ordinal"),
    feature_selection.SelectKBest(k=3),
    make_union(TruncatedSVD(2), preprocessing.StandardScaler()),
]
WITH_HOLES = [
    impute.SimpleImputer(),
    impute.KNNImputer(),
    ensemble.RandomForestClassifier(10),
    ensemble.HistGradientBoostingClassifier(max_iter=10),
    make_pipeline(impute.SimpleImputer(strategy="median"), logistic()),
]
OF_INTEGERS = [
    preprocessing.OneHotEncoder(sparse_output=False),
    preprocessing.OneHotEncoder(sparse_output=False, drop="first"),
    preprocessing.OrdinalEncoder(),
    preprocessing.TargetEncoder(),
    preprocessing.StandardScaler(),
    impute.SimpleImputer(missing_values=3, strategy="most_frequent"),
    logistic(),
    svm.SVC(),
    ensemble.RandomForestClassifier(5),
]


def by_skl2onnx(estimator, x, y, dtype, options=None):
    x = x.astype(dtype)
    np.random.seed(0)  # what the estimators draw from
    fitted = clone(estimator).fit(x[:300], y[:300])
    types = [("x", TYPES[dtype]([None, x.shape[1]]))]
    return skl2onnx.convert_sklearn(
        fitted, initial_types=types, options=options, target_opset={"": 18, "ai.onnx.ml": 3}
    ), x[200:]


def by_onnxmltools(estimator, y, fitting=None, **options):
    x = HOLES.astype(np.float32)
    fitted = clone(estimator).fit(x[:300], y[:300], **fitting or {})
    is_light = isinstance(fitted, lightgbm.LGBMModel)
    convert = onnxmltools.convert_lightgbm if is_light else onnxmltools.convert_xgboost
    return convert(fitted, initial_types=[("x", FloatTensorType([None, 6]))], **options), x[200:]


def _scikit_learn():
    floats = ("float32", "float64")
    for estimator, kind, dtype in product(CLASSIFIERS, LABELS, floats):
        if dtype == "float32" or kind in ("two", "words"):
            yield estimator, X, LABELS[kind], kind, dtype
    for estimator, kind in product(CLASSIFIERS, ("two", "words")):
        yield estimator, X, LABELS[kind], kind, "float32", {"zipmap": False, "raw_scores": True}
    for option in ({"zipmap": "columns"}, {"zipmap": False, "output_class_labels": True}):
        yield logistic(), X, LABELS["words"], "words", "float32", option
    yield tree(), X, THREE, "three", "float32", {"decision_leaf": True, "zipmap": False}
    yield tree(), X, np.stack([THREE, LABELS["two"]], 1), "pairs", "float32", {"zipmap": False}
    targets = {"one": Y, "several": np.stack([Y, -Y * Y], 1)}
    for estimator, kind, dtype in product(REGRESSORS, targets, floats):
        yield estimator, X, targets[kind], kind, dtype
    for estimator, dtype in product(OTHERS, floats):
        yield estimator, X, THREE, "three", dtype
    # In float64, skl2onnx never finishes converting a tree that splits on missing values.
    for estimator, kind in product(WITH_HOLES, ("two", "three")):
        yield estimator, HOLES, LABELS[kind], f"{kind}, holes", "float32"
    for estimator in OF_INTEGERS:
        yield estimator, X[:, 4:], LABELS["two"], "two", "int64"


def _boosted():
    few = {"n_estimators": 12, "n_jobs": 1}
    light = {**few, "verbose": -1}
    for kind in LABELS:
        for more in ({}, {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}):
            yield lightgbm.LGBMClassifier(**light, **more), LABELS[kind], kind, {}
        kinds = {"fitting": {"categorical_feature": [4, 5]}, "zipmap": False}
        yield lightgbm.LGBMClassifier(**light, min_data_per_group=5), LABELS[kind], kind, kinds
    for objective in ("regression", "poisson", "quantile"):
        for options in ({}, {"split": 5}):
            yield lightgbm.LGBMRegressor(**light, objective=objective), Y * Y, "one", options
    for kind, family in product(("two", "three"), (xgboost.XGBClassifier, xgboost.XGBRFClassifier)):
        yield family(**few), LABELS[kind], kind, {}
    yield xgboost.XGBClassifier(**few, objective="multi:softmax"), THREE, "three", {}
    for objective in ("reg:squarederror", "reg:logistic", "count:poisson", "reg:gamma"):
        yield xgboost.XGBRegressor(**few, objective=objective), 1 / (1 + Y * Y), objective, {}


def models():
    """Names, each with a function that gives a ModelProto and inputs for it."""
    for estimator, x, y, kind, *rest in _scikit_learn():
        name = " ".join(f"{estimator} {kind} {rest}".split())
        yield name, partial(by_skl2onnx, estimator, x, y, *rest)
    for estimator, y, kind, options in _boosted():
        name = f"{type(estimator).__name__} {kind} {options}"
        yield name, partial(by_onnxmltools, estimator, y, **options)
