"""The MCP tools: arguments in, one engine call, reply out."""
