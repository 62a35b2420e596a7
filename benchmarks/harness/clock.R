# Times one peer by the rules of clock.py. Usage: Rscript clock.R SCRIPT FOLDER
#
# SCRIPT evaluates to a named list of peers. Each has `packages`, and `prepare`, which takes the data and the options
# and returns the call to time. Its `answer`, if any, turns the result and the data into a list of arrays.

arguments <- commandArgs(trailingOnly = TRUE)
in_folder <- function(name) file.path(arguments[2], name)

load_or_quit <- function(package) {
  if (!requireNamespace(package, quietly = TRUE)) {
    writeLines(package, in_folder("missing"))
    quit()
  }
  suppressMessages(library(package, character.only = TRUE))
}

timed <- function(call) {
  start <- Sys.time()
  result <- call()
  list(seconds = as.numeric(Sys.time() - start, units = "secs"), result = result)
}

watched <- function(call) {
  cell_bytes <- c(56, 8)
  before <- gc(reset = TRUE)[, "used"]
  run <- timed(call)
  c(run, memory = sum((gc()[, "max used"] - before) * cell_bytes))
}

load_or_quit("jsonlite")
request <- read_json(in_folder("request.json"))
peer <- source(arguments[1])$value[[request$peer]]
for (package in peer$packages) load_or_quit(package)
data <- lapply(seq_along(request$shapes), function(index) {
  shape <- unlist(request$shapes[[index]])
  array(readBin(in_folder(paste0(index, ".bin")), "double", prod(shape)), shape)
})

set.seed(0)
call <- do.call(peer$prepare, c(data, request$options))
first <- watched(call)
second <- if (first$seconds > request$slow) first else watched(call)
times <- second$seconds
while (sum(times) < request$budget || (length(times) < 3 && second$seconds < request$slow / 2))
  times <- c(times, timed(call)$seconds)

answer <- if (is.null(peer$answer)) list() else lapply(do.call(peer$answer, c(list(first$result), data)), unclass)
reply <- list(timing = c(first$seconds, min(times), second$memory), answer = unname(answer))
write_json(reply, in_folder("reply.json"), digits = NA, na = "null")
