"""The evidence that follows a report's answer. A section is a function from results to blocks, for every medium."""
