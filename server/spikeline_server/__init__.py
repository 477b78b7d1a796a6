"""The command line, the MCP transports and the HTTP routes."""
