"""How alike texts are, by the character n-grams that they share.

This needs no model, so no other member can influence it, and it works in any language.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

_MAX_CHARACTERS = 4000
"""Of a longer text, only the end counts."""
_ROWS_AT_ONCE = 100


def text_vectors(texts: Sequence[str]) -> csr_matrix:
    """A TF-IDF matrix with a row per text. The dot product of two rows is their cosine."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # scikit-learn is slow to import

    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    # The dot gives even an empty text one n-gram.
    return vectoriser.fit_transform(f"{text[-_MAX_CHARACTERS:]} ." for text in texts)


def nearest_texts(texts: Sequence[str], first: int, count: int) -> NDArray[np.intp]:
    """For each text from index ``first`` on, the indices of up to ``count`` that are most like it.

    A text is not its own neighbour. There must be two texts or more.
    """
    vectors, count = text_vectors(texts), min(count, len(texts) - 1)
    nearest = []
    for start in range(first, len(texts), _ROWS_AT_ONCE):
        likeness = (vectors[start : start + _ROWS_AT_ONCE] @ vectors.T).toarray()
        np.fill_diagonal(likeness[:, start:], -1)
        nearest.append(np.argsort(-likeness, axis=1, kind="stable")[:, :count])
    return np.concatenate(nearest)
