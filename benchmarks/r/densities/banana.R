log_density <- function(x, data) {
  u <- data$rotation %*% x
  a <- u[c(TRUE, FALSE)]
  b <- u[c(FALSE, TRUE)]
  -sum((a^2 - b)^2 / 0.01 + (a - 1)^2)
}
