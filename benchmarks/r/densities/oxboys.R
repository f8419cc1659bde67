prepare <- function(data) within(data, subject <- subject + 1L)

log_density <- function(x, data) {
  x <- unname(x) # Indexing would copy a name for every row.
  sd <- exp(x[1:3])
  effects <- matrix(x[-(1:6)], ncol = 2)
  a <- effects[, 1]
  b <- effects[, 2]
  sum(log(2) + dnorm(sd, 0, data$scale, log = TRUE) + x[1:3]) +
    log(3 / 4) - 4 * log(cosh(x[4])) +
    sum(dnorm(x[5:6], 0, data$mean_sd, log = TRUE)) +
    sum(dnorm(a, x[5], sd[1], log = TRUE)) +
    sum(dnorm(b, x[6] + tanh(x[4]) * sd[2] * (a - x[5]) / sd[1], sd[2] / cosh(x[4]), log = TRUE)) +
    sum(dnorm(data$y, a[data$subject] + b[data$subject] * data$time, sd[3], log = TRUE))
}
