prepare <- function(data) within(data, herd <- herd + 1L)

log_density <- function(x, data) {
  x <- unname(x)
  z <- x[-(1:5)]
  probability <- plogis(data$design %*% x[2:5] + exp(x[1]) * z[data$herd])
  log(2) + dnorm(exp(x[1]), log = TRUE) + x[1] + sum(dnorm(x[2:5], 0, 2.5, log = TRUE)) +
    sum(dnorm(z, log = TRUE)) + sum(dbinom(data$cases, data$size, probability, log = TRUE))
}
