log_density <- function(x, data) {
  x <- unname(x) # c() would copy the names.
  -sum((x^2 + c(x[-1], x[1])^2 - 2)^2)
}
