log_density <- function(x, data) {
  x <- unname(x) # Recycling would copy a name for every element.
  sigma <- exp(x[1])
  b <- x[2:6]
  z <- x[-(1:6)]
  logit <- sigma * z - rep(b, each = length(z))
  log(2) + dnorm(sigma, 0, 2, log = TRUE) + x[1] +
    sum(dnorm(b, 0, 3, log = TRUE)) +
    sum(dnorm(z, log = TRUE)) +
    sum(plogis((2 * data$y - 1) * logit, log.p = TRUE))
}
