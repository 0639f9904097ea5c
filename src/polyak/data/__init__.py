"""Arrays, frames and files, all seen as a repeatable source of row blocks."""
