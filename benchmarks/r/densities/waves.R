log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  sum(dnorm(u[-(1:3)], log = TRUE), dnorm(u[1:3], sin(2 * u[4:6]), 0.05, log = TRUE))
}
