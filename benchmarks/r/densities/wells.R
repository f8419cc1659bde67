log_density <- function(x, data) {
  sum(dnorm(x, 0, 2.5, log = TRUE)) +
    sum(plogis((2 * data$y - 1) * (data$design %*% x), log.p = TRUE))
}
