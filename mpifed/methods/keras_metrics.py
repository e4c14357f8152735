"""One of Keras' metrics as a function of a split's labels and predictions. It imports no Keras."""

import re
import threading
from typing import Any

import numpy as np

_using = threading.Lock()  # a metric object has one state, and threads score different clients
_BY_CLASS = re.compile("sparse|categorical|onehot")


def is_keras_metric(given: Any) -> bool:
    return hasattr(given, "reset_state") or _is_stock(given)


def own_name(metric: Any) -> str | None:
    """The name that the user gave a metric object. Keras' own are numbered by the process."""
    name = getattr(metric, "name", None) if hasattr(metric, "reset_state") else None
    is_default = name and _plain(re.sub(r"_\d+$", "", name)) == _plain(type(metric).__name__)
    return None if is_default else name


def score(metric: Any, y: np.ndarray, predicted: np.ndarray) -> float:
    """The metric of these rows alone; the mean, where it gives a value for each class or row."""
    if _is_stock(metric):
        y, predicted = _in_its_form(metric, y, predicted)
    with _using:
        if hasattr(metric, "reset_state"):
            metric.reset_state()
        return float(np.mean(np.asarray(metric(y, predicted))))


def _in_its_form(metric: Any, y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, ...]:
    """Keras' metrics differ in whether they take class numbers, shares or logits."""
    if y.dtype.kind == "f":  # regression
        return tuple(a.astype(np.float32).reshape(len(y), -1) for a in (y, predicted))
    kind = _plain(getattr(metric, "__name__", type(metric).__name__))
    options = vars(metric) | getattr(metric, "_fn_kwargs", {})
    picks_largest = options.get("threshold", 0) is None or options.get("sparse_y_pred") is False
    if predicted.ndim == 1 and (_BY_CLASS.search(kind) or picks_largest):
        predicted = np.stack([1 - predicted, predicted], axis=1)
    is_binary = predicted.ndim == 1
    if kind == "accuracy" or (options.get("sparse_y_pred") and kind != "binaryiou"):
        return y, (predicted > 0.5).astype(int) if is_binary else predicted.argmax(axis=1)
    is_cut_at_zero = options.get("threshold") == 0 or options.get("thresholds") == [0]
    if options.get("from_logits") or options.get("_from_logits") or is_cut_at_zero:
        shares = np.clip(predicted.astype(float), 1e-30, 1 - 1e-15)
        predicted = np.log(shares / (1 - shares) if is_binary else shares).astype(np.float32)
    if is_binary:
        return y[:, None].astype(np.float32), predicted[:, None]
    if "sparse" in kind or options.get("sparse_y_true"):
        return y, predicted
    return (y[:, None] == np.arange(predicted.shape[1])).astype(np.float32), predicted


def _is_stock(given: Any) -> bool:
    return getattr(given, "__module__", "").startswith("keras.")


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
