log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  sum(dt(u, 2, log = TRUE))
}
