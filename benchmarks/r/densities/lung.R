log_density <- function(x, data) {
  log_hazard <- exp(x[[1]]) * (data$log_time - data$design %*% x[-1])
  sum(dnorm(x, 0, 5, log = TRUE)) +
    sum(data$died * (x[[1]] + log_hazard - data$log_time) - exp(log_hazard))
}
