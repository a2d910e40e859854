"""The manager as MCP tools: `server.serve_stdio` for a command, `http.serve` inside a kernel."""
