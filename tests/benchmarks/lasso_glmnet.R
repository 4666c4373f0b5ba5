# Times glmnet on the doubles in one file, and writes the seconds and the slopes to another.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
sizes <- as.integer(arguments[3:5])
given <- file(arguments[1], "rb")
x <- matrix(readBin(given, "double", sizes[1] * sizes[2]), sizes[1])
y <- readBin(given, "double", sizes[1])
lambda <- readBin(given, "double", sizes[3])
close(given)

glmnet.control(fdev = 0, devmax = 1)
settings <- list(thresh = as.numeric(arguments[8]), maxit = 1e8)
if (packageVersion("glmnet") >= "5.0") settings <- list(control = settings)
solver <- if (arguments[7] == "cv") cv.glmnet else glmnet
run <- function(x, y) {
  options <- list(quote(x), quote(y), family = arguments[6], lambda = lambda, standardize = FALSE)
  do.call(solver, c(options, settings))
}
invisible(suppressWarnings(glmnet(x[1:60, 1:2], y[1:60], family = arguments[6])))
invisible(gc())
cat("ready\n")

times <- c()
while (length(times) == 0 || sum(times) + min(times) < 0.3) {
  start <- Sys.time()
  fit <- run(x, y)
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}
slopes <- if (arguments[7] == "cv") NULL else as.vector(as.matrix(fit$beta))
writeBin(c(min(times), slopes), arguments[2])
