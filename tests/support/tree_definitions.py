"""What the kernels for decision trees mean, as plain loops."""

import numpy as np


def tree_ensemble(x, nodes, thresholds, leaves, roots, base=0, *, depth, combine):
    def leaf(row, at):
        while at < len(nodes):
            feature, missing, below, above, equal = map(int, nodes[at])
            if np.isnan(row[feature]):
                at = missing
            elif row[feature] == thresholds[at]:
                at = equal
            else:
                at = below if row[feature] < thresholds[at] else above
        return leaves[at - len(nodes)]

    y = np.zeros((len(x), len(roots), leaves.shape[1]))
    for i, group in np.ndindex(y.shape[:2]):
        y[i, group] = getattr(np, combine)([leaf(x[i], int(root)) for root in roots[group]], axis=0)
    return y.reshape(len(x), len(roots) * leaves.shape[1]) + base


DEFINITIONS = {"TreeEnsemble": tree_ensemble}
