"""conda-build runs this in the installed package's environment."""

import numpy as np
import scipy.sparse

import jitsparse as js

X = scipy.sparse.random_array((4096, 300), density=0.2, format="csr", rng=0)
x, rows = next(iter(js.SparseLoader(js.SparseDataset(X, np.arange(4096)), 1024, shuffle=True)))
np.testing.assert_array_equal(x.to_dense(), X[rows.numpy()].toarray())
