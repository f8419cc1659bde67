log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  sum(0.5 * u - exp(u) - log(pi) / 2)
}
