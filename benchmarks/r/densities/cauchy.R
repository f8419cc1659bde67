log_density <- function(x, data) {
  if (all(abs(x) <= 100)) sum(log((dcauchy(x, -5) + dcauchy(x, 5)) / 2)) else -Inf
}
