prepare <- function(data) within(data, county <- county + 1L)

log_density <- function(x, data) {
  x <- unname(x) # Indexing would copy a name for every row.
  sd <- exp(x[3:4])
  a <- x[-(1:4)]
  sum(dnorm(x[1:2], 0, 10, log = TRUE)) +
    sum(log(2) + dnorm(sd, log = TRUE) + x[3:4]) +
    sum(dnorm(a, x[1], sd[1], log = TRUE)) +
    sum(dnorm(data$y, a[data$county] + x[2] * data$basement, sd[2], log = TRUE))
}
