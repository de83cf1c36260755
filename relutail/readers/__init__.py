"""The user's logs, tables and arrays, as `Data`. `files` and `objects` are the ways in."""
