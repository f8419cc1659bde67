log_density <- function(x, data) {
  u <- drop(data$matrix %*% (x - data$center))
  centers <- rbind(c(0, 14, -10), c(0, 0, 25), matrix(0, 18, 3))
  scales <- rep(c(1, 0.3, 2), each = 20)
  components <- colSums(matrix(dnorm(u, centers, scales, log = TRUE), 20)) + log(c(0.6, 0.3, 0.1))
  max(components) + log(sum(exp(components - max(components))))
}
