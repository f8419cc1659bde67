log_density <- function(x, data) {
  increments <- x - c(0, x[-length(x)])
  sum(2 * increments - exp(increments))
}
