# Runs bridgesampling over the sets of draws that benchmarks/rbridge.py has written.
# Usage: Rscript driver.R DIRECTORY NUM_SETS METHOD...

suppressPackageStartupMessages(library(bridgesampling))

arguments <- commandArgs(trailingOnly = TRUE)
directory <- arguments[1]
set_indices <- seq_len(as.integer(arguments[2])) - 1
methods <- arguments[-(1:2)]

model <- new.env()
model$prepare <- identity
source(file.path(directory, "density.R"), local = model)

# A file holds int32 (is integer, rank, shape), then float64 values in column-major order.
read_array <- function(path) {
  file <- file(path, "rb")
  on.exit(close(file))
  header <- readBin(file, "integer", 2)
  shape <- readBin(file, "integer", header[2])
  values <- readBin(file, "double", prod(shape))
  if (header[1]) values <- as.integer(values)
  if (length(shape) > 1) array(values, shape) else values
}

read_set <- function(index) {
  path <- function(...) file.path(directory, index, ...)
  draws <- read_array(path("draws"))
  names <- paste0("x", seq_len(dim(draws)[3]))
  chains <- lapply(seq_len(dim(draws)[1]), function(chain) {
    coda::mcmc(matrix(draws[chain, , ], ncol = length(names), dimnames = list(NULL, names)))
  })
  data <- sapply(list.files(path("data")), \(name) read_array(path("data", name)), simplify = FALSE)
  set <- list(
    samples = coda::mcmc.list(chains),
    seed = read_array(path("seed")),
    data = model$prepare(data),
    bound = setNames(rep(Inf, length(names)), names)
  )

  expected <- read_array(path("log_density"))
  actual <- apply(read_array(path("points")), 1, model$log_density, data = set$data)
  if (!isTRUE(all(abs(actual - expected) <= 1e-9 * (1 + abs(expected))))) {
    stop(
      "The R and JAX log densities differ on set ", index, ".\n  R:   ", toString(actual),
      "\n  JAX: ", toString(expected),
      call. = FALSE
    )
  }
  set
}

try_or_null <- function(expression) {
  tryCatch(suppressWarnings(expression), error = function(error) {
    message("bridgesampling failed: ", conditionMessage(error))
    NULL
  })
}

estimate_logml <- function(set, method, ...) {
  set.seed(set$seed)
  start <- Sys.time() # proc.time() counts only whole milliseconds.
  fit <- try_or_null(bridge_sampler(
    set$samples,
    log_posterior = model$log_density, data = set$data,
    lb = -set$bound, ub = set$bound, method = method, silent = TRUE, ...
  ))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  if (is.null(fit) || !is.finite(fit$logml)) {
    return(c(NaN, NaN, seconds))
  }
  cv <- if (method == "normal") try_or_null(error_measures(fit)$cv)
  c(fit$logml, if (is.null(cv)) NaN else cv, seconds)
}

# Loads namespaces and byte-compiles, on few draws and iterations, since a whole call can be slow.
warm_up <- function(set, method) {
  set$samples <- window(set$samples, end = min(100, coda::niter(set$samples)))
  invisible(estimate_logml(set, method, maxiter = 10))
}

results <- file(file.path(directory, "results"), "wb")
for (index in set_indices) {
  set <- read_set(index)
  for (method in methods) {
    if (index == 0) warm_up(set, method)
    writeBin(estimate_logml(set, method), results)
  }
}
close(results)
