# dt would recompute the normalising constant for every row.
log_density <- function(x, data) {
  df <- exp(x[[1]])
  residuals <- (data$y - data$design %*% x[-(1:2)]) / exp(x[[2]])
  sum(dnorm(x, data$prior_mean, log = TRUE)) +
    length(residuals) * (dt(0, df, log = TRUE) - x[[2]]) -
    (df + 1) / 2 * sum(log1p(residuals^2 / df))
}
