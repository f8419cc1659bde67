log_density <- function(x, data) {
  sum(dnorm(x, log = TRUE))
}
