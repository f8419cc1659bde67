log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  reflected <- (12 - u) / 0.25
  components <- c(
    sum(u - exp(u)) + log(0.85),
    sum(reflected - exp(reflected) - log(0.25)) + log(0.15)
  )
  max(components) + log(sum(exp(components - max(components))))
}
