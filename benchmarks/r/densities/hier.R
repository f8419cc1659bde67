log_density <- function(x, data) {
  log_v <- x[[1]]
  theta <- x[-1]
  -log_v - exp(-log_v) +
    sum(dnorm(theta, 0, exp(log_v / 2), log = TRUE)) +
    sum(dnorm(data$y, theta, 1, log = TRUE))
}
