"""The 1,797 handwritten 8×8 digits that scikit-learn embeds (Alpaydin and Kaynak, UCI, 1998)."""

import numpy as np

from tppr.data.catalogue import Catalogue, Entries, RawImages

NAME = "digits"


def read_digits() -> Catalogue:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    grey = np.round(digits.images * 255 / 16).astype(np.uint8)
    store = RawImages("digit", np.repeat(grey[..., None], 3, axis=-1))
    entries = Entries(store, np.arange(len(grey)), digits.target)
    names = [str(digit) for digit in range(10)]
    return Catalogue(names, entries, entries[:0], "scikit-learn's digits")
