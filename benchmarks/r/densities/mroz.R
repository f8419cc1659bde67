log_density <- function(x, data) {
  sum(dnorm(x, 0, 5, log = TRUE)) +
    sum(plogis((2 * data$y - 1) * (data$design %*% x), log.p = TRUE))
}
