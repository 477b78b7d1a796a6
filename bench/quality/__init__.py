"""How often investigate_spike is right, measured through webhook pushes and MCP calls."""
