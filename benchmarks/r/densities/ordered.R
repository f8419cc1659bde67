log_density <- function(x, data) {
  if (is.unsorted(x)) -Inf else sum(dnorm(x, log = TRUE))
}
