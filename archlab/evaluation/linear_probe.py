"""A linear probe: multinomial logistic regression on frozen, standardised vectors."""

from collections.abc import Iterator, Sequence

import numpy as np

L2_PENALTIES = 1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5  # loss = mean NLL + penalty / 2 * |weights|^2
MAX_ITERATIONS = 200


class LinearProbe:
    def __init__(self, vectors: np.ndarray, labels: Sequence[int]) -> None:
        # The lower bound prevents standardisation from amplifying rounding noise.
        self.mean, self.std = vectors.mean(0), vectors.std(0).clip(min=1e-5)
        self.inputs, self.labels = self.compute_features(vectors), np.array(labels)

    def compute_features(self, vectors: np.ndarray) -> np.ndarray:
        """Standardise `vectors` [n, d] and append a column of ones for the bias: [n, d + 1]."""
        return np.pad((vectors - self.mean) / self.std, ((0, 0), (0, 1)), constant_values=1)

    def compute_loss(self, flat_weights: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        """Return the L2-regularised loss and its gradient. The bias is not penalised."""
        weights = flat_weights.reshape(-1, self.inputs.shape[1])
        logits, label_indices = self.inputs @ weights.T, (np.arange(len(self.labels)), self.labels)
        logits -= logits.max(1, keepdims=True)
        exponentials = np.exp(logits)
        normaliser = exponentials.sum(1)
        residuals = exponentials / exponentials.sum(1, keepdims=True)
        residuals[label_indices] -= 1
        penalised_weights = np.pad(weights[:, :-1], ((0, 0), (0, 1)))
        mean_nll = (np.log(normaliser) - logits[label_indices]).mean()
        loss = mean_nll + penalty / 2 * (penalised_weights**2).sum()
        return loss, (residuals.T @ self.inputs / len(logits) + penalty * penalised_weights).ravel()

    def iterate_fits(self) -> Iterator[tuple[float, np.ndarray]]:
        """Yield each penalty and its weights [classes, d + 1], warm-starting each fit."""
        from scipy.optimize import minimize

        weights = np.zeros((self.labels.max() + 1, self.inputs.shape[1]))
        for penalty in L2_PENALTIES:
            options = {"maxiter": MAX_ITERATIONS, "gtol": 1e-4}
            result = minimize(
                self.compute_loss, weights.ravel(), (penalty,), "L-BFGS-B", True, options=options
            )
            weights = result.x.reshape(weights.shape)
            yield penalty, weights
