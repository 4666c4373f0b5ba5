# Writes the three glmnet_*.csv files. Run it from this folder: Rscript glmnet.R
library(glmnet)
set.seed(1)
n <- 60
p <- 8
x <- round(sweep(matrix(rnorm(n * p), n) + rnorm(n), 2, c(1, 10, 0.1, 1, 3, 1, 1, 2), "*") + 2, 3)
colnames(x) <- paste0("x", 1:p)
signal <- drop(scale(x)[, 1:4] %*% c(1, -0.8, 0.6, 0.3))
data <- data.frame(x, w = round(runif(n, 0.2, 2), 2), o = round(rnorm(n, 0, 0.3), 2))
data$gaussian <- round(3 + signal + rnorm(n), 3)
data$binomial <- rbinom(n, 1, plogis(signal))
data$poisson <- rpois(n, exp(signal / 2 + data$o))
data$fold <- rep(1:5, length.out = n)
write.csv(data, "glmnet_data.csv", row.names = FALSE)

alphas <- c(0.2, 0.05, 0.005)
factors <- c(0, 2, 1, 1, 0.5, 1.5, 1, 1) # glmnet rescales these to average 1, as they do already
cases <- list(
  plain = list(),
  weighted = list(weights = data$w, offset = data$o),
  unscaled = list(standardize = FALSE),
  no_intercept = list(intercept = FALSE),
  factors = list(penalty.factor = factors),
  elastic = list(alpha = 0.5)
)
rows <- list()
for (family in c("gaussian", "binomial", "poisson")) {
  for (case in names(cases)) {
    # glmnet scales a Gaussian response, which changes the meaning of its ridge.
    if (family == "gaussian" && case == "elastic") next
    options <- list(x, data[[family]], family = family, lambda = alphas, thresh = 1e-22, maxit = 1e8)
    fit <- do.call(glmnet, c(options, cases[[case]]))
    params <- signif(t(as.matrix(coef(fit))), 10)
    rows[[length(rows) + 1]] <- data.frame(family, case, alpha = alphas, params, row.names = NULL)
  }
}
fits <- do.call(rbind, rows)
names(fits)[4] <- "Intercept"
write.csv(fits, "glmnet_fits.csv", row.names = FALSE)

rows <- list()
for (family in c("gaussian", "binomial", "poisson")) {
  y <- data[[family]]
  centred <- scale(x) * sqrt(n / (n - 1))
  grid <- max(abs(crossprod(centred, y - mean(y)))) / n * 10^(-3 * (0:29) / 99)
  fit <- cv.glmnet(x, y, family = family, lambda = grid, foldid = data$fold, thresh = 1e-20)
  rows[[family]] <- data.frame(family, alpha = grid, score = fit$cvm, std_err = fit$cvsd)
}
scores <- do.call(rbind, rows)
scores[-1] <- signif(scores[-1], 8)
write.csv(scores, "glmnet_scores.csv", row.names = FALSE)
