"""Prints a caution when a script reads a text table in a way that loses or changes data.

`profiles` gets a file's doubts. Each library's `doubts` module works out how a read handled them.
`rules` says which outcomes are harmful and how to fix them, and `verdict` prints the cautions.
"""
