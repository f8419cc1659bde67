log_density <- function(x, data) {
  mu <- x[[1]]
  tau <- exp(x[[2]])
  z <- x[-(1:2)]
  dnorm(mu, 0, 5, log = TRUE) + log(2) + dcauchy(tau, 0, 5, log = TRUE) + x[[2]] +
    sum(dnorm(z, log = TRUE)) +
    sum(dnorm(data$y, mu + tau * z, data$s, log = TRUE))
}
