log_density <- function(x, data) {
  sum(dlogis(x - c(0, x[-length(x)]), log = TRUE))
}
