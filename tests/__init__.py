"""Everything that is not the product. docs/development.md describes the folders."""
