"""What only the whole job shows. Apart from slow-start, these read its clock and stacks, and not one trace."""
