log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  lgamma(51.5) - lgamma(1.5) - 50 * log(3 * pi) - 51.5 * log1p(sum(u^2) / 3)
}
