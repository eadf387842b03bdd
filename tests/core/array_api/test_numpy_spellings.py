"""The errors for names that NumPy has and kernelry lacks."""

import re
from operator import attrgetter

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.numpy_spellings import SPELLINGS


def test_the_error_names_what_to_use():
    with pytest.raises(AttributeError, match=r"'arctan2'\. Use kr\.atan2\("):
        _ = kr.arctan2
    with pytest.raises(AttributeError, match=r"'dot'\. Use a @ b"):
        _ = kr.ones(2).dot
    with pytest.raises(AttributeError, match=r"no attribute 'arctan3'$"):
        _ = kr.arctan3


def test_a_missing_name_stays_missing():
    x = kr.ones(2)
    assert not any(hasattr(owner, "dot") for owner in (kr, kr.Tensor, x))
    assert {"dot", "copy"} & set(dir(x)) == {"copy"}


def test_each_row_leads_from_numpys_names_to_ours():
    for names, fix in SPELLINGS.items():
        for name in names.split():
            theirs = [(np, kr), (np.ndarray, kr.Tensor)]
            assert any(hasattr(a, name) and not hasattr(b, name) for a, b in theirs), name
        for owner, path in re.findall(r"\b(kr|x)\.([\w.]+)", fix):
            attrgetter(path)(kr if owner == "kr" else kr.ones(2))
