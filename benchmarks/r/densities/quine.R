log_density <- function(x, data) {
  mean <- exp(data$design %*% x[-1])
  sum(dnorm(x, 0, 3, log = TRUE)) + sum(dnbinom(data$y, size = exp(x[1]), mu = mean, log = TRUE))
}
