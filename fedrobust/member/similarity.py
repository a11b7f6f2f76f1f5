"""Measure how alike texts are, by the character n-grams that they share.

This needs no model, so no other member can influence it, and it works in any language.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

_MAX_CHARACTERS = 4000
"""Only this many characters at the end of a text count."""
_TEXTS_PER_BATCH = 100


def text_vectors(texts: Sequence[str]) -> csr_matrix:
    """A TF-IDF matrix with a row for each text. The dot product of two rows is their cosine."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # scikit-learn is slow to import

    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    # The added full stop gives even an empty text one n-gram.
    return vectoriser.fit_transform(f"{text[-_MAX_CHARACTERS:]} ." for text in texts)


def nearest_texts(texts: Sequence[str], first_query: int, count: int) -> NDArray[np.intp]:
    """Find up to ``count`` nearest neighbours for each text in ``texts[first_query:]``.

    Returns a row of indices into ``texts`` for each of those texts, nearest first. A text is not
    its own neighbour. There must be two texts or more.
    """
    vectors = text_vectors(texts)
    count = min(count, len(texts) - 1)
    batches = []
    for start in range(first_query, len(texts), _TEXTS_PER_BATCH):
        cosines = (vectors[start : start + _TEXTS_PER_BATCH] @ vectors.T).toarray()
        np.fill_diagonal(cosines[:, start:], -1)  # each text's cosine with itself
        batches.append(np.argsort(-cosines, axis=1, kind="stable")[:, :count])
    return np.concatenate(batches)
