"""The fit behind a calibration."""

import numpy as np


def logistic(odds: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    """Slope and intercept by Newton's method, with a slight ridge in case the two classes do not overlap."""
    inputs, weights = np.column_stack([odds, np.ones(len(odds))]), np.zeros(2)
    for _ in range(50):
        chance = 1 / (1 + np.exp(-inputs @ weights))
        curvature = inputs.T * (chance * (1 - chance)) @ inputs + 0.01 * np.eye(2)
        weights += np.linalg.solve(curvature, inputs.T @ (true - chance) - 0.01 * weights)
    return float(weights[0]), float(weights[1])
