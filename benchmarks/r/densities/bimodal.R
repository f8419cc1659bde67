log_density <- function(x, data) {
  log((dnorm(x[[1]], -3) + dnorm(x[[1]], 3)) / 2) + sum(dnorm(x[-1], log = TRUE))
}
