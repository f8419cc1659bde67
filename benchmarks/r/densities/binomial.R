log_density <- function(x, data) {
  log(45) + 3 * plogis(x[[1]], log.p = TRUE) + 9 * plogis(-x[[1]], log.p = TRUE)
}
