log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  sum(dnorm(u[1:6], log = TRUE), dnorm(u[7:12], u[1:6]^2 / 2, 0.05, log = TRUE))
}
