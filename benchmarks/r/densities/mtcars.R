log_density <- function(x, data) {
  sigma <- exp(x[[1]])
  coefficients <- x[-1]
  log(2) + dnorm(sigma, 0, 10, log = TRUE) + x[[1]] +
    sum(dnorm(coefficients, 0, data$prior_sd, log = TRUE)) +
    sum(dnorm(data$y, data$design %*% coefficients, sigma, log = TRUE))
}
