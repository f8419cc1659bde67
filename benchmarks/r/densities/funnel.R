log_density <- function(x, data) {
  dnorm(x[[1]], log = TRUE) + sum(dnorm(x[-1], 0, exp(x[[1]] / 2), log = TRUE))
}
