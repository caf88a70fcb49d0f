"""The call tree, and its views: layers, lines, operators, memory and collectives."""
