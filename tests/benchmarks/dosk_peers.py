"""The peers that need PyTorch: python dosk_peers.py <peer> <file with x, y and new>.

Prints the seconds of a warm fit and the predictions, as JSON. Inputs arrive standardised.
"""

import contextlib
import json
import sys
import time
import warnings

import numpy as np
import torch


def fit_gpytorch(x, y):
    """Matérn 3/2 with a length scale for each variable, by exact marginal likelihood."""
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            shape = gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=x.shape[1])
            shape.lengthscale = x.shape[1] ** 0.5
            self.kernel = gpytorch.kernels.ScaleKernel(shape)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x, y = torch.tensor(x), torch.tensor(y)
    model = Process(x, y).double()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.LBFGS(model.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss():
        optimiser.zero_grad()
        value = -evidence(model(x), y)
        value.backward()
        return value

    optimiser.step(compute_loss)
    model.eval()
    return lambda new: model(torch.tensor(new)).mean.detach().numpy()


def fit_xrfm(x, y):
    """Its defaults with a diagonal feature matrix; a fifth of the rows validate it."""
    from xrfm import xRFM

    model = xRFM(device="cpu", tuning_metric="mse", verbose=False, random_state=0)
    model.rfm_params["model"]["diag"] = True
    x, y, cut = torch.tensor(x).float(), torch.tensor(y[:, None]).float(), len(y) // 5
    model.fit(x[cut:], y[cut:], x[:cut], y[:cut])
    return lambda new: np.ravel(model.predict(torch.tensor(new).float()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fit, case = {"GPyTorch": fit_gpytorch, "xRFM": fit_xrfm}[sys.argv[1]], np.load(sys.argv[2])
    with contextlib.redirect_stdout(sys.stderr):
        fit(case["x"][:50], case["y"][:50])
        start = time.perf_counter()
        predict = fit(case["x"], case["y"])
        output = [time.perf_counter() - start, predict(case["new"]).tolist()]
    print(json.dumps(output))
