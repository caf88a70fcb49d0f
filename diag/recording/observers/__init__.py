"""Each observer watches one thing, and changes nothing. docs/development.md has the rules that they follow."""
