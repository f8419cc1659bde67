log_density <- function(x, data) {
  sum(dt(x, 3, log = TRUE))
}
