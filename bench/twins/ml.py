"""scikit-learn's preprocessing in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

TWINS: dict[str, Callable[..., Any]] = {
    "ArrayFeatureExtractor": lambda x, columns: x.index_select(-1, columns),
    "Binarizer": lambda x, threshold=0.0: (x > threshold).to(x.dtype),
    "CDist": lambda a, b, metric: torch.cdist(a, b),
    "FeatureVectorizer": lambda *parts, inputdimensions: torch.cat(parts, -1),
    "Imputer": lambda x, imputed_value_floats: torch.where(x == 0, torch.tensor(imputed_value_floats), x),
    "Normalizer": lambda x, norm: functional.normalize(x, dim=-1),
    "OneHotEncoder": lambda x, cats_int64s: (x.long()[..., None] == torch.tensor(cats_int64s)).float(),
    "Scaler": lambda x, offset, scale: (x - torch.tensor(offset)) * torch.tensor(scale),
}
